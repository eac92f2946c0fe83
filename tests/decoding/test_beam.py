"""Beam search, against a plain Python search and against enumeration."""

import itertools

import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy.special import log_softmax

import jaxspec as js
from tests.models.tiny import reference_logits, tiny_model

V, EOS = 5, 4
PROMPTS = [[0, 1, 2], [3], [2, 2]]
LIMITS = [7, 6, 4]
STOP = js.Stop(eos=[EOS], words=[[2, 3, 1]])


def lookup(table, tokens):
    """Logits that depend on the last token and on the sum of all, so on the whole ancestry."""
    return table[tokens, tokens.cumsum(axis=-1) % V]


def random_table(seed):
    return np.random.default_rng(seed).normal(0, 1.5, (V, V, V)).astype(np.float32)


def search(table, limits=LIMITS, **options):
    options = {"num_beams": 3, "stop": STOP, "length_penalty": 1.0, "diversity": 0.0} | options
    for name in ("length_penalty", "diversity"):  # One shape for all, so one compilation.
        options[name] = np.broadcast_to(options[name], 3)
    model = js.FunctionModel(lookup, V, weights=table)
    return js.beam_search(model, PROMPTS, max_new_tokens=limits, **options)


def table_logprobs(table):
    return lambda history: log_softmax(lookup(table.astype(float), np.array(history))[-1])


def ends(history):
    return history[-1] == EOS or history[-3:] == [2, 3, 1]


def plain_search(logprobs, prompt, limit, penalty=1.0, diversity=0.0, early=False, ends=ends):
    """Three beams. Returns (score, tokens) pairs, best first."""
    live, found = [(0.0, [])], []
    for length in range(1, limit + 1):
        ranked = sorted(
            (-(total + gain + diversity * beam), total + gain, [*tokens, token])
            for beam, (total, tokens) in enumerate(live)
            for token, gain in enumerate(logprobs(prompt + tokens))
            if gain > -np.inf
        )
        for _, total, tokens in ranked[:3]:
            if ends(prompt + tokens) or length == limit:
                found.append((total / length**penalty, tokens))
        found = sorted(found, reverse=True)[:3]
        live = [(total, tokens) for _, total, tokens in ranked if not ends(prompt + tokens)][:3]
        horizon = limit if early == "never" and penalty > 0 else length
        if len(found) == 3 and (early is True or max(live)[0] / horizon**penalty <= found[-1][0]):
            break
    return found


def assert_found(beams, row, wanted):
    assert beams.to_lists(include_eos=True)[row] == [tokens for _, tokens in wanted]
    np.testing.assert_allclose(beams.scores[row], [score for score, _ in wanted], rtol=1e-4)


@pytest.mark.parametrize("early", [False, True, "never"])
def test_equals_a_plain_search(early):
    reasons = set()
    for seed in range(20):
        table, rng = random_table(seed), np.random.default_rng(seed)
        penalties, rates = rng.choice([-0.5, 0, 1, 2], 3), rng.choice([0, 0.7], 3)
        beams = search(table, length_penalty=penalties, diversity=rates, early_stopping=early)
        assert beams.ok.all()
        for row, settings in enumerate(zip(PROMPTS, LIMITS, penalties, rates, strict=True)):
            assert_found(beams, row, plain_search(table_logprobs(table), *settings, early))
        reasons |= set(beams.finish_reason.ravel().tolist())
    assert reasons == {js.FinishReason.EOS, js.FinishReason.STOP_WORD, js.FinishReason.LENGTH}


def test_enough_beams_find_every_sequence_and_leave_the_other_ranks_empty():
    table = random_table(0)
    beams = search(table, [2, 1, 0], num_beams=32, num_results=24, length_penalty=0.0)
    logprobs = table_logprobs(table)
    everything = [[EOS]] + [list(pair) for pair in itertools.product(range(EOS), range(V))]
    totals = [
        sum(logprobs(PROMPTS[0] + tokens[:i])[token] for i, token in enumerate(tokens))
        for tokens in everything
    ]
    lists = beams.to_lists(include_eos=True)
    assert lists[0] == [everything[i] for i in np.argsort(totals)[::-1]]
    assert (len(lists[1]), lists[2]) == (V, [[]])
    assert np.exp(beams.scores).sum(axis=1) == pytest.approx(1, abs=1e-5)
    assert (beams.tokens[0, 21:] == -1).all()
    assert (beams.finish_reason[0, 21:] == js.FinishReason.INVALID).all()
    chex.assert_shape(beams.scores, (3, 24))


def test_an_eos_counts_in_the_score_but_not_in_the_length():
    # 0, 1, 2 and the EOS follow one another at -1.5 each. The rest goes to 3, a second EOS here.
    table = np.full((V, V, V), -np.inf, np.float32)
    for token, following in {3: 0, 0: 1, 1: 2, 2: EOS}.items():
        table[token, :, following], table[token, :, 3] = -1.5, np.log1p(-np.exp(-1.5))
    beams = search(table, length_penalty=0.5, stop=js.Stop(eos=[3, EOS], words=[[2, 3, 1]]))
    assert beams.to_lists()[1] == [[], [0], [0, 1]]
    logprobs = np.log1p(-np.exp(-1.5)) - 1.5 * np.arange(3)
    np.testing.assert_allclose(beams.cumulative_logprobs[1], logprobs, rtol=1e-5)
    np.testing.assert_allclose(beams.scores[1], logprobs / np.sqrt([1, 2, 3]), rtol=1e-5)


def test_processors_follow_each_beams_own_history():
    table = random_table(1)
    processors = [js.Penalties(frequency=0.5), js.NoRepeatNgram(2), js.MinLength(3)]
    beams = search(table, processors=processors)
    for row, prompt in enumerate(PROMPTS):

        def processed(history, prompt=prompt):
            new = history[len(prompt) :]
            logprobs = table_logprobs(table)(history) - 0.5 * np.bincount(new, minlength=V)
            logprobs[[b for a, b in itertools.pairwise(history) if a == history[-1]]] = -np.inf
            logprobs[EOS] -= np.inf if len(new) < 3 else 0
            return logprobs

        assert_found(beams, row, plain_search(processed, prompt, LIMITS[row]))


def test_a_transformer_attends_through_the_table_even_past_its_window():
    model = tiny_model(window=(4, None), sinks=1)
    beams = js.beam_search(model, PROMPTS, num_beams=3, max_new_tokens=7)
    for row, prompt in enumerate(PROMPTS):
        wanted = plain_search(
            lambda history: log_softmax(reference_logits(model, history)[-1]),
            prompt,
            7,
            ends=lambda _: False,
        )
        assert_found(beams, row, wanted)


def test_invalid_logits_flag_their_own_row():
    table = random_table(2)
    table[..., 3] = -np.inf  # So only the prompt [3] reads table[3].
    healthy = search(table)
    for bad in (np.nan, -np.inf):
        beams = search(jnp.asarray(table).at[3].set(bad))
        assert beams.ok.tolist() == [True, False, True]
        assert beams.to_lists() == [healthy.to_lists()[0], [], healthy.to_lists()[2]]


def test_infinite_logits_share_the_mass():
    table = random_table(0)
    table[..., :2] = np.inf
    beams = search(table)
    np.testing.assert_allclose(beams.scores, np.log(0.5), rtol=1e-5)


def test_works_under_jit_and_new_values_compile_once():
    prompts = np.array([[0, 1, 2], [3, 0, 0], [2, 2, 0]]), np.array([3, 1, 2])

    @jax.jit
    @chex.assert_max_traces(n=1)
    def run(table, limits, penalty):
        model = js.FunctionModel(lookup, V, weights=table)
        options = {"num_beams": 3, "stop": STOP, "capacity": 8, "length_penalty": penalty}
        return js.beam_search(model, prompts, max_new_tokens=limits, **options)

    for seed, penalty in enumerate([0.0, 2.0]):
        table = random_table(seed)
        beams = run(table, np.array([7, 6, 9]), penalty)
        assert beams.to_lists()[:2] == search(table, length_penalty=penalty).to_lists()[:2]
        assert beams.ok.tolist() == [True, True, False]
    assert not run(table, np.array(LIMITS), float("nan")).ok.any()


@jax.tree_util.register_static
class CoolsRow1:
    def init(self, sequences, stop, vocab_size):
        return ()

    def advance(self, state, token):
        return state

    def apply(self, state, logits, params):
        return logits, params.replace(temperature=params.temperature.at[1].set(0.5))


def test_a_row_whose_parameters_a_processor_changes_is_not_ok():
    assert search(random_table(0), processors=[CoolsRow1()]).ok.tolist() == [True, False, True]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"num_beams": 0}, "num_beams must be from 1 to 1024; got 0"),
        ({"num_beams": 2.0}, "num_beams must be a Python integer"),
        ({"num_results": 5}, "num_results must be from 1 to 4; got 5"),
        ({"early_stopping": "always"}, "early_stopping must be True, False or"),
        ({"length_penalty": np.nan}, "length_penalty must be finite"),
        ({"length_penalty": [1, 2]}, "length_penalty must be a scalar or have one value a row"),
        ({"diversity": -1}, "diversity must be finite and >= 0"),
        ({"processors": [js.TopPDecay(0.5)]}, "beam_search has no top_p"),
        ({"processors": [js.ProcessorChain((js.TopPDecay(0.5),))]}, "beam_search has no top_p"),
        ({"max_new_tokens": 30}, "must fit the model's context of 32"),
    ],
)
def test_bad_arguments(options, message):
    with pytest.raises((TypeError, ValueError), match=message):
        js.beam_search(tiny_model(), PROMPTS, **{"max_new_tokens": 4} | options)


@pytest.mark.hub
def test_matches_transformers_on_gpt2():
    import torch
    import transformers

    torch.set_num_threads(1)  # Its idle threads spin, against XLA's.
    name = "openai-community/gpt2"
    theirs = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    model, tokenizer = js.load_model(name), js.load_tokenizer(name)
    prompts = [tokenizer.encode(text) for text in ("The meaning of life is", "She said that")]
    eos = tokenizer.encode(".") + tokenizer.encode("\n")
    controls = {"repetition_penalty": 1.3, "no_repeat_ngram_size": 2, "min_new_tokens": 6}
    processors = [js.Penalties(repetition=1.3), js.NoRepeatNgram(2), js.MinLength(6)]
    for options, their_controls, our_controls in [
        ({"length_penalty": 1.0}, {}, []),
        ({"length_penalty": 0.0}, {}, []),
        ({"length_penalty": 0.5, "early_stopping": True}, controls, processors),
    ]:
        options |= {"num_beams": 4, "max_new_tokens": 14}
        beams = js.beam_search(
            model, prompts, stop=js.Stop(eos=eos), processors=our_controls, **options
        )
        assert (beams.finish_reason == js.FinishReason.EOS).any()
        for row, prompt in enumerate(prompts):
            output = theirs.generate(
                torch.tensor([prompt]),
                eos_token_id=eos,
                pad_token_id=50256,
                num_return_sequences=4,
                return_dict_in_generate=True,
                output_scores=True,
                **options | their_controls,
            )
            new = [
                [t for t in ids[len(prompt) :] if t != 50256] for ids in output.sequences.tolist()
            ]
            assert_found(beams, row, list(zip(output.sequences_scores.tolist(), new, strict=True)))
