"""Trains EAGLE-3 for the toy target on the target's own answers, saves it, and drafts with it."""

import tempfile

import jax

import jaxspec as js

PROMPTS = [list(text.encode()) for text in ("def ", "The ", "class ", "A ", "If ", "Return ")]
CONFIG = js.TrainingConfig(steps=100, batch_tokens=256, passage_length=64)


def main() -> None:
    target, _ = js.toy_pair()
    trained, report = js.train_eagle(target, config=CONFIG, prompts=PROMPTS * 8, length=2)
    print(report)
    with tempfile.TemporaryDirectory() as folder:
        js.save_drafter(trained, folder)
        drafter = js.load_drafter(folder, target)

    out = js.generate(jax.random.key(0), target, PROMPTS, max_new_tokens=48, drafter=drafter)
    print(f"{out.tokens_per_round:.2f} tokens for each pass of the target")
    assert out.tokens_per_round > 1.5


if __name__ == "__main__":
    main()
