"""Calls of every public function on tiny inputs. Each makes its arguments anew, from the host."""

import dataclasses
import tempfile

import jax
import numpy as np

import jaxspec as js
from jaxspec import testing
from tests.tables import BUSHY, CHECKSUMS, VOCAB, FixedDrafter, KeyedModel, TableModel

CALLS = {}

PROMPTS = [[1, 2, 1], [3]]
SIZES = {"max_new_tokens": 3, "capacity": 3, "prompt_capacity": 3}
RECORDS = {"top_logprobs": 2, "entropy": True, "kept_tokens": 2}
PATHS = [[[1, 2, 3], [1, 2, 4]], [[0, 1, 1], [0, 2, 1]]]


def call(function):
    """Registers a function. If it has a parameter, that takes two keys."""
    CALLS[function.__name__] = function
    return function


def numbers(*shape, seed=0):
    """Float64, which only `jax_enable_x64` keeps, with values that float32 holds exactly."""
    return np.random.default_rng(seed).normal(size=shape).astype(np.float32).astype(np.float64)


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class WideTableModel(TableModel):
    """One that can run under x64, where its logits are float64 and its sums int64."""

    def commit(self, cache, pending, nodes, count):
        return super().commit(cache, pending, nodes, count).astype(cache.dtype)


def table(seed=0):
    return WideTableModel(jax.device_put(numbers(CHECKSUMS, VOCAB, VOCAB, seed=seed)))


def params():
    return js.SamplingParams([0.7, 0.0], top_k=4, top_p=0.9, min_p=0.01)


def processors():
    return [
        js.LogitBias({1: 0.5}),
        js.Penalties(1.2, 0.1, [0.1, 0.2], include_prompt=True),
        js.MinLength(2),
        js.BadWords([[2, 2]]),
        js.NoRepeatNgram(3),
        js.TopPDecay(0.9, reset_token=1),
        js.Constraint.regex("[a-d][a-d]?[^b]*", [b"", b"a", b"b", b"c", b"d"], after="c"),
        js.ThinkingBudget(1, [3], [b"", b"a", b"b", b"c", b"d"]),
    ]


def stop():
    return js.Stop(0, [[4, 4]])


def summed(weights, tokens):
    return weights[tokens].cumsum(axis=1)


def cursor_step(weights, tokens, cache, cursor):
    entries = weights[tokens].astype(cache.dtype)
    cache = jax.lax.dynamic_update_slice_in_dim(cache, entries, cursor, axis=1)
    return jax.lax.dynamic_slice_in_dim(cache.cumsum(axis=1), cursor, tokens.shape[1], 1), cache


def cursor_model():
    weights = jax.device_put(numbers(VOCAB, VOCAB))
    return js.CursorModel(
        cursor_step, VOCAB, weights, make_cache=lambda size: jax.numpy.zeros((1, size, VOCAB))
    )


@call
def sampling(keys):
    logits = numbers(2, VOCAB)
    return (
        js.sample(keys, logits, params(), position=[1, 2], active=[True, False], logprobs=True),
        js.request_keys(keys, 2),
        js.draw_keys(keys, [[0, 1]], js.Role.DRAFT, [3, 4]),
    )


@call
def filters():
    logits = numbers(2, VOCAB)
    return (
        js.mask_logits(logits, params()),
        js.top_k(logits, [2, 3]),
        js.top_p(logits, 0.8),
        js.min_p(logits, 0.2),
        js.keep_tokens(logits, [1, 3, -1], [1, 2]),
        js.probs(logits, params()),
        js.softmax(logits, numbers(VOCAB), finished=[False, True], eos=0),
        js.sorted_candidates(logits, params(), 3),
        js.token_logprobs(logits, [1, -1], params()),
        js.backend_info("xla").name,
    )


@call
def accepting(keys):
    target, draft, tokens = numbers(2, 3, VOCAB), numbers(2, 2, VOCAB, seed=1), [[1, 2], [3, 4]]
    return js.accept_drafts(keys, target, tokens, draft, params(), [2, 1], logprobs=True)


@call
def verifiers(keys):
    drafts, logits = js.ExplicitDrafts.from_paths(PATHS, [4, 5]), numbers(2, 5, VOCAB)
    tree, draft_logits = drafts.tree, jax.device_put(numbers(2, 5, VOCAB, seed=1))
    sampled = dataclasses.replace(tree, logits=draft_logits)
    chain = js.DraftTree.chain(tree.tokens[:, 0], tree.tokens[:, 1:3], logits=draft_logits[:, :2])
    verdict = js.verify_match(keys, tree, logits, params(), position=1)
    return (
        (verdict, verdict.num_emitted, drafts.best_path(verdict), js.format_tree(tree, verdict)),
        js.verify_typical(keys, tree, logits, params()),
        js.verify_rejection(keys, sampled, logits, params()),
        js.verify_block(keys, chain, logits[:, :3], params()),
    )


@call
def trees():
    drafts, positions = js.ExplicitDrafts.from_paths(PATHS, 4, [3, 2]), [[0, 1, 2, 1]]
    tree = drafts.tree
    return (
        (drafts, drafts.block, drafts.packed(), tree.lineages, tree.in_use),
        js.merge_paths(PATHS),
        js.merge_prefixes(tree, depth_first=True),
        js.leaf_paths(tree),
        js.unpack_mask(js.pack_mask(tree.mask), 5),
        js.parents_from_positions(positions),
        js.mask_from_positions(positions),
        js.compact_cache(np.arange(12, dtype=np.int32).reshape(2, 6), 1, [[0, 2], [0, -1]]),
        js.best_medusa_tree([[0.5, 0.2], [0.4, 0.1]], 4),
    )


@call
def own_loop(keys):
    sequences, logits = js.Sequences.start(PROMPTS, 3, capacity=3), numbers(2, VOCAB)
    sequences = js.forward_tokens(sequences, [2, 4], stop())
    chain = [*processors(), js.ThinkingBudget([2, 9], 1), lambda logits, history: logits / 2]
    processed = js.process_logits(chain, sequences, logits, params(), stop=stop())
    sequences = js.forward_tokens(sequences, js.sample(keys, *processed), stop())
    return processed, sequences, sequences.last(2), sequences.total_lengths, sequences.history()


@call
def processors_by_hand():
    sequences = js.Sequences.start(PROMPTS, 3, capacity=3)
    logits, rows = jax.device_put(np.float32(numbers(2, VOCAB))), params().broadcast((2,))
    states = [each.init(sequences, stop().broadcast(2), VOCAB) for each in processors()]
    return [
        each.apply(each.advance(state, sequences.prompts[:, 0]), logits, rows)
        for each, state in zip(processors(), states, strict=True)
    ]


@call
def rollouts(keys):
    policy = cursor_model()
    draft = js.FunctionModel(summed, VOCAB, jax.device_put(numbers(VOCAB, VOCAB, seed=1)))
    controls = {"params": params(), "processors": processors(), "stop": stop()}
    drafter = js.ModelDrafter(draft, 1)
    out = js.generate(keys, policy, PROMPTS, drafter=drafter, **controls, **SIZES, **RECORDS)
    scores = js.rescore(out.align(policy(out.history(pad=0))), out, **controls)
    summary = out.tokens_per_round, out.stats.acceptance_rate, out.cumulative_logprobs
    return out, summary, out.kept_overflow, scores, draft([[1, 2]])


@call
def rounds(keys):
    model = table()
    state = js.init(keys, model, PROMPTS, params(), drafter=BUSHY, num_samples=2, **SIZES)
    first = js.step(state, model, drafter=BUSHY)
    state = js.replace_rows(first.state, [1, 0, 3, 2], state)
    return first.verdict, js.decode(state, model, drafter=BUSHY, max_rounds=2).output


@call
def turns(keys):
    model, options = table(), {"drafter": BUSHY, "processors": [js.MinLength(2)]}
    state = js.init(keys, model, PROMPTS, params(), max_new_tokens=1, capacity=4, **options)
    state = js.extend(state, model, [[1, 2], None], max_new_tokens=2, **options)
    state = js.extend(state, model, np.array([[-1], [3]]), max_new_tokens=[2, 1], **options)
    out = js.decode(state, model, **options).output
    details = {"entropy": True, "top_logprobs": 2}
    return out, js.score(model, PROMPTS, out, params(), options["processors"], stop(), **details)


def drafting_with(make):
    def run():
        options = {"params": js.SamplingParams(0.0), "drafter": make(), **SIZES}
        return js.generate(jax.random.key(0), table(), PROMPTS, **options)

    return run


CALLS["draft_model"] = drafting_with(lambda: js.ModelDrafter(table(1), 2))
CALLS["ngram"] = drafting_with(lambda: js.NgramDrafter(2, 2))
CALLS["suffix"] = drafting_with(lambda: js.SuffixDrafter(2, rollouts=[[1, 2]], max_ngram=2))
CALLS["lookahead"] = drafting_with(lambda: js.LookaheadDrafter(2, 2, 2))
CALLS["recycling"] = drafting_with(lambda: js.RecyclingDrafter(3))


@call
def adaptive():
    adaptive = js.Adaptive(js.ModelDrafter(table(1), 1), costs={0: 1, 1: 1.7})
    state = js.init(
        jax.random.key(0), table(), PROMPTS, js.SamplingParams(0.0), drafter=adaptive, **SIZES
    )
    state = js.step(state, table(), drafter=adaptive).state
    measured = js.measure_costs(state, table(), drafter=adaptive)
    return js.decode(state, table(), drafter=adaptive).output, [*measured]


@call
def beams():
    edits = [each for each in processors() if not isinstance(each, js.TopPDecay)]
    options = {"num_beams": 2, "diversity": 0.1, "processors": edits, "stop": stop()}
    found = js.beam_search(table(), PROMPTS, **options, **SIZES)
    return found, found.to_lists()


@call
def streams(keys):
    options = {"tokenizer": js.ByteTokenizer(), "stop_strings": ["\x04"], "logprobs": True}
    chunks = js.stream(keys, table(), PROMPTS, **options, **SIZES)
    requests = [PROMPTS[0], js.Request(PROMPTS[1], js.SamplingParams(0.5), key=keys[0])]
    done = js.generate_many(keys, table(), requests, batch_size=2, **options, **SIZES)
    return [(each.tokens, each.text) for each in (*chunks, *done)]


@call
def scheduling(keys):
    pool = js.Scheduler(keys[0], table(), batch_size=2, logprobs=True, **SIZES)
    pool.add(PROMPTS[0])
    pool.add(js.Request(PROMPTS[1], processors=[js.MinLength(2)]))
    done = pool.step()
    pool.set_model(table())
    done += pool
    pool.add(js.Request([], max_new_tokens=0), after=done[0])
    return js.Generation.stack([*done, *pool])


@call
def paging(keys):
    model = KeyedModel(table().table)
    pool = js.Scheduler(keys[0], model, batch_size=1, page_size=2, num_samples=2, max_new_tokens=2)
    pool.add([1, 2, 3, 4])
    return [each.tokens for each in pool]


@call
def tuning(keys):
    js.tune(keys, table(), PROMPTS, max_new_tokens=2, drafters=[FixedDrafter.of([1], size=2)])


@call
def checking_a_model():
    return sorted(testing.check_model(table()))


def checking_exactness():
    """Too slow to be one of `CALLS`."""
    testing.check_exactness(samples=1024)


@call
def attention():
    cache = js.KVCache.empty(2, 4, num_layers=1, num_kv_heads=1, head_dim=4, window=3, sinks=1)
    block = js.ExplicitDrafts.from_paths(PATHS, 0).block
    heads = jax.device_put(np.float32(numbers(2, 5, 1, 4)))
    output, entry = js.tree_attention(heads, heads, heads, cache.layer(0), block)
    nodes, count = jax.device_put((np.int32([[0, 1]] * 2), np.int32([2, 1])))
    return output, cache.commit([entry], nodes, count)


@call
def products():
    inputs, weight = jax.device_put((np.float32(numbers(2, 3, 4)), np.float32(numbers(8, 4))))
    normalised = js.rms_norm(inputs, jax.device_put(np.float16(numbers(4))))
    return js.linear(normalised, weight, activation="silu", gated=True, residual=inputs)


@call
def transformer():
    from flax import nnx

    from tests.models.tiny import tiny_model

    with tempfile.TemporaryDirectory() as folder:
        js.save_model(tiny_model(num_layers=1), folder)
        js.export_model(js.load_model(folder), f"{folder}/export")
        model = js.load_model(f"{folder}/export")
    fresh = jax.eval_shape(lambda: js.Transformer(model.config, rngs=nnx.Rngs(0)))
    out = js.generate(jax.random.key(0), model, PROMPTS, js.SamplingParams(0.0), **SIZES)
    return out.tokens, model(out.history(pad=0)[:, :3]), fresh.dtype.name


@call
def adapters():
    from tests.models.tiny import tiny_model

    small = js.quantize(tiny_model(num_layers=1))
    policy = js.add_lora(jax.random.key(0), small, 2, targets=["up_proj"])
    return policy([[1, 2]])


def published(writer, **sizes):
    from tests.checkpoints import published_drafters as published

    write = getattr(published, writer)
    target = WideTableModel(jax.device_put(numbers(CHECKSUMS, 16, 16)), 16)
    with tempfile.TemporaryDirectory() as folder:
        drafter = dataclasses.replace(js.load_drafter(write(folder), target), length=2, **sizes)
    options = {"max_new_tokens": 2, "capacity": 2, "prompt_capacity": 2, "drafter": drafter}
    state = js.init(jax.random.key(0), target, [[1, 2]], js.SamplingParams(0.0), **options)
    return js.step(state, target, drafter=drafter).tree.tokens


CALLS["eagle_tree"] = lambda: published("write_eagle", tree=4, paths=2)
CALLS["dflash"] = lambda: published("write_dflash")


@call
def hybrid():
    """One pass: without `jit`, each of its many operations compiles on its own."""
    from tests.models.tiny import DELTA_NET, EXPERTS, tiny_model

    with tempfile.TemporaryDirectory() as folder:
        js.save_model(tiny_model(num_layers=1, mixers=(DELTA_NET,), mlps=(EXPERTS,)), folder)
        model, defaults = js.load_model(folder), js.load_sampling_params(folder)
    return model([[1, 2]]), defaults


def recurrent_step(weights, token, state):
    state += weights[token].astype(state.dtype)
    return state, state


@call
def recurrent_model():
    weights, start = jax.device_put((numbers(VOCAB, VOCAB), np.zeros(VOCAB, np.float32)))
    model = js.RecurrentModel(recurrent_step, VOCAB, weights, initial_state=start)
    return js.generate(jax.random.key(0), model, PROMPTS, js.SamplingParams(0.0), **SIZES).tokens


@call
def toys():
    target, heads = js.toy_pair()[0], js.toy_heads()
    with tempfile.TemporaryDirectory() as folder:
        js.save_heads(heads[0], folder)
        js.save_drafter(js.toy_drafter("block"), f"{folder}/block")
        return jax.tree.leaves(
            (js.load_heads(folder, target), js.load_drafter(f"{folder}/block", target))
        )


TRAINING = js.TrainingConfig(steps=2, batch_tokens=8, passage_length=8)
TEXT = np.arange(80) % VOCAB


@call
def medusa():
    heads, _ = js.train_medusa(table(), TEXT, TRAINING, num_heads=2, mlp_width=4)
    return drafting_with(lambda: js.MedusaDrafter(heads, [(0,), (0, 0)]))().tokens


@call
def recurrent():
    head, _ = js.train_recurrent(table(), TEXT, TRAINING, length=2, num_layers=1, mlp_width=4)
    return drafting_with(lambda: js.RecurrentDrafter(head, 2, 2))().tokens


def learning_with(train):
    def run():
        shape = {"length": 1, "num_layers": 1, "mlp_width": 4, "target_layers": [0]}
        drafter, report = train(dataclasses.replace(TRAINING, steps=1), shape)
        rollouts = js.generate(
            jax.random.key(0),
            table(),
            [[1, 2, 1, 0, 4]],
            max_new_tokens=3,
            capacity=3,
            prompt_capacity=5,
        )
        learner, _ = js.update_drafter(
            jax.random.key(0), js.Learner.start(drafter), table(), rollouts
        )
        return report.train_tokens, learner.drafter.network.dtype.name

    return run


CALLS["eagle"] = learning_with(lambda config, shape: js.train_eagle(table(), TEXT, config, **shape))
CALLS["dspark"] = learning_with(
    lambda config, shape: js.train_block(table(), TEXT, config, **shape)
)


@call
def distillation():
    sizes = {"context_length": 8, "width": 4, "num_layers": 1, "num_heads": 1, "mlp_width": 4}
    shape = js.TransformerConfig(vocab_size=VOCAB, **sizes)
    return js.train_draft(table(), TEXT, TRAINING, draft=shape)[0].dtype.name
