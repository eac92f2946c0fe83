"""What the n-gram, suffix, recycling and lookahead drafters propose."""

from dataclasses import replace

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxspec as js
from jaxspec.core.processor import as_processors
from jaxspec.drafters.lookahead import NgramPool
from tests.tables import random_model, table_model

pytestmark = pytest.mark.quick

LETTERS = table_model(np.zeros(26))


def ids(text):
    return [ord(letter) - ord("a") for letter in text]


def letters(tokens):
    return "".join(chr(ord("a") + token) for token in np.ravel(tokens) if token >= 0)


def sequences(*prompts):
    return js.Sequences.start([ids(prompt) for prompt in prompts], 16)


@jax.jit
def start(drafter, sequences):
    return drafter.init(LETTERS, sequences)


@jax.jit
def propose(drafter, state, sequences):
    chain = as_processors((), 26)
    context = js.DraftContext(LETTERS, sequences, None, js.SamplingParams(), chain, (), True, "xla")
    return drafter.propose(state, context)


@jax.jit
def play(drafter, state, tree, successors):
    """A greedy round in which token `t` is followed by `successors[t]`."""
    predictions, depths = successors[tree.tokens], tree.depths
    agrees = tree.tokens == jnp.take_along_axis(predictions, jnp.maximum(tree.parents, 0), 1)
    reached = jnp.all(agrees.at[:, 0].set(True)[:, None] | ~tree.mask, -1) & tree.in_use
    last, rows = jnp.argmax(reached * (depths + 1), axis=1), jnp.arange(len(depths))
    path, logits = jnp.maximum(tree.lineages[rows, last], 0), jax.nn.one_hot(predictions, 26)
    emitted, count = predictions[rows[:, None], path], depths[rows, last] + 1
    seen = js.TargetPass(tree.tokens, depths, tree.mask, logits, (), logits, path, emitted, count)
    return drafter.update(state, LETTERS, tree, seen), seen


def successors(pairs):
    table = np.full(26, 25)
    for before, after in map(ids, pairs.split()):
        table[before] = after
    return table


def branches(tree, row=0):
    """Each draft, spelt from the root."""
    tokens, parents, spelt = np.asarray(tree.tokens)[row], np.asarray(tree.parents)[row], [""]
    for node in range(1, np.asarray(tree.num_nodes)[row]):
        spelt.append(spelt[parents[node]] + letters(tokens[node]))
    return spelt[1:]


def test_ngram_copies_after_the_longest_match_then_the_latest():
    cases = {"abxyzcbuvwab": "xyz", "axyzauvwa": "uvw", "xabab": "aba", "abc": "", "a": ""}
    tree = propose(js.NgramDrafter(3), (), sequences(*cases))
    assert [["", *branches(tree, row)][-1] for row in range(5)] == list(cases.values())
    tree = propose(js.NgramDrafter(3, min_ngram=2), (), sequences(*cases))
    assert tree.num_nodes.tolist() == [4, 1, 4, 1, 1]


def suffix_drafts(drafter, *texts):
    """Each row's chain. A text is a prompt, a space and the output so far."""
    prompts, outputs = zip(*(text.split(" ") for text in texts), strict=True)
    tree = propose(drafter, (), js.forward_tokens(sequences(*prompts), [*map(ids, outputs)]))
    return [["", *branches(tree, row)][-1] for row in range(len(texts))]


def test_suffix_matches_vote_by_their_length():
    cases = {
        "axbaxcaya ": "xc",  # Two against one, and then the later of two.
        "baxcaydayba ": "xc",  # A longer match outweighs two,
        "baxayayayayayba ": "ya",  # but not five.
        "abc ": "",
    }
    assert suffix_drafts(js.SuffixDrafter(2), *cases) == [*cases.values()]


def test_suffix_reads_the_rows_with_the_same_prompt():
    texts = "p ", "q abz", "p abcd", "p abc"
    assert suffix_drafts(js.SuffixDrafter(2), *texts) == ["ab", "", "", "d"]
    assert suffix_drafts(js.SuffixDrafter(2, siblings=0), *texts) == [""] * 4


@pytest.mark.parametrize(
    "rollouts",
    [[ids("abc"), ids("xy"), [25, 99]], np.array([[0, 1, 2], [23, 24, -1], [25, 99, -1]])],
)
def test_suffix_reads_each_rollout_to_its_end_within_the_vocabulary(rollouts):
    drafter = js.SuffixDrafter(2, rollouts=rollouts)
    assert suffix_drafts(drafter, "a ", "b ", "x ", "z ") == ["bc", "c", "y", ""]
    np.testing.assert_array_equal(replace(drafter, length=3).rollouts, drafter.rollouts)


@pytest.mark.parametrize(
    ("rollouts", "error"),
    [("ab", TypeError), ([[0.5]], TypeError), ([1, 2], ValueError), ([[1, -2]], ValueError)],
)
def test_bad_rollouts(rollouts, error):
    with pytest.raises(error, match="rollouts must"):
        js.SuffixDrafter(rollouts=rollouts)


def test_pool_drops_a_repeat_then_the_oldest():
    @jax.jit
    def look_up(ngrams):
        pool = NgramPool.empty(3, 8, 2).insert(ngrams, jnp.array([5, 2, 0]))
        return pool.continuations(jnp.full(3, ids("k")[0]), 2)

    found = look_up(jnp.array([[ids(ngram) for ngram in ("ka", "kb", "ka", "kc", "xd")]] * 3))
    assert [letters(row) for row in np.asarray(found)] == ["ac", "ab", ""]


def test_lookahead_round_with_a_full_window():
    drafter, text = js.LookaheadDrafter(2, 3, 2), sequences("xxxrmerbfr")
    window = jnp.array([[ids("ab"), ids("cd")]])
    state = start(drafter, text)._replace(window=window, filled=jnp.array([2]))
    tree = propose(drafter, state, text)
    assert branches(tree) == ["b", "c", "cd", "m", "me", "bf"]

    state, seen = play(drafter, state, tree, successors("rm me ek bg dh"))
    assert letters(seen.next_tokens) == "mek"
    assert letters(state.window) == "bgdh"
    inserted = np.asarray(state.pool.ngrams)[0, 10 : state.pool.size[0]]
    assert [letters(ngram) for ngram in inserted] == ["abg", "cdh", "frm", "rme", "mek"]


def test_a_lookahead_draft_from_its_positions_to_the_accepted_offsets():
    @jax.jit
    def verify(tokens, positions, table):
        listed = js.DraftTree(tokens, js.parents_from_positions(positions), jnp.array([8]), 2)
        tree = js.merge_prefixes(listed, depth_first=True).tree
        logits = jax.nn.one_hot(table[tree.tokens], 26)
        return js.verify_match(jax.random.key(0), tree, logits, js.SamplingParams(0))

    positions = np.array([[9, 10, 10, 11, 10, 11, 10, 11]])
    verdict = verify(np.array([ids("rbcdmebf")]), positions, successors("rm me ek bg dh"))
    assert letters(verdict.tokens) == "mek"
    assert (np.asarray(verdict.path)[0, 1:] - 1).tolist() == [4, 5]


def test_lookahead_fills_its_window_by_each_rows_own_settings():
    drafter = js.LookaheadDrafter([2, 1, 1, 2], [4, 2, 1, 2], [0, 2, 0, 1])
    text = sequences("abcd", "axaya", "aa", "axaya")
    state, drafts = start(drafter, text), []
    for _ in range(4):
        tree = propose(drafter, state, text)
        drafts.append([branches(tree, row) for row in range(4)])
        state, _ = play(drafter, state, tree, successors("ap pq qr cs st tu dz"))
    # A filler, then the lanes, which start from "a" and "c"; then the root stands in for "a".
    assert [each[0] for each in drafts] == [
        ["b", "ba", "bac"],
        ["a", "ap", "ac", "acs"],
        ["p", "pq", "c", "cs", "cst"],
        ["q", "qr", "s", "st", "stu"],
    ]
    assert drafts[0][1:] == [["x", "y"], [], ["a", "y"]]


def test_lookahead_runs_no_more_nodes_than_it_needs():
    text = sequences("ab")
    for settings, drafts in {(4, 3, 2): 11, (1, 1, 0): 0, (1, 2, 0): 0}.items():
        drafter = js.LookaheadDrafter(*settings)
        tree = jax.eval_shape(propose, drafter, jax.eval_shape(start, drafter, text), text)
        assert tree.tokens.shape == (1, 1 + drafts)
        jax.eval_shape(play, drafter, jax.eval_shape(start, drafter, text), tree, successors(""))


def test_recycling_grows_its_tree_from_the_table_and_learns_from_rejected_nodes():
    table = np.full((26, 2), -1)
    table[ids("rab")] = [ids("ab"), ids("cd"), [-1, -1]]
    drafter = js.RecyclingDrafter([(0,), (1,), (0, 0), (0, 1), (1, 0)], table)
    text = sequences("r", "x")
    state = start(drafter, text)
    tree = propose(drafter, state, text)
    assert [branches(tree, row) for row in range(2)] == [["a", "b", "ac", "ad"], []]

    state, _ = play(drafter, state, tree, successors("rb be af cg dh xy"))
    learnt = np.asarray(drafter.seeded(state).table)[:, 0]
    assert letters(learnt[ids("rbacdx")]) == "befghy"
    assert np.sum(learnt >= 0) == 6


def test_recycling_reads_the_prompt():
    model, drafter = random_model(0), js.RecyclingDrafter(4)
    state = js.init(jax.random.key(0), model, [[1, 2, 1, 3]], max_new_tokens=1, drafter=drafter)
    table = np.asarray(state.drafter_state)[0]
    for token, seen, followed in ((2, [1, 2], 1), (1, [1, 2, 1], 3)):
        others = [each for each in np.argsort(-model.logits_after(seen)) if each != followed]
        assert table[token].tolist() == [followed, *others, -1, -1, -1]
    assert (table[[0, 3, 4]] == -1).all()


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: js.NgramDrafter(0), "length must be from 1 to 256; got 0"),
        (lambda: js.NgramDrafter(min_ngram=5), "min_ngram must be from 1 to 4; got 5"),
        (lambda: js.LookaheadDrafter(guesses=-1), "guesses must be from 0 to 64; got -1"),
        (lambda: js.LookaheadDrafter([2, 5], max_window=4), "window must be from 1 to 4; got 5"),
        (lambda: jax.jit(js.LookaheadDrafter)(2), "max_window must be given when window is traced"),
        (lambda: start(js.LookaheadDrafter([1, 2]), sequences("a")), "window must be a scalar or"),
        (lambda: js.RecyclingDrafter(1), "tree must be from 2 to 4096; got 1"),
        (lambda: js.RecyclingDrafter([(2,)], np.zeros((5, 2), int)), "the tree's 3 ranks"),
        (lambda: js.RecyclingDrafter(2, [[7]]), "table must be ids below 1, or -1; got 7"),
        (lambda: start(js.RecyclingDrafter(2, [[0]]), sequences("a")), "target's 26 ids; got 1"),
        (lambda: js.RecyclingDrafter().seeded([[0]]), r"tables must have shape \[B, V, ranks\]"),
    ],
)
def test_bad_settings(call, message):
    with pytest.raises(ValueError, match=message):
        call()
