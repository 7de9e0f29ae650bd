"""What an evaluation takes from a model's card. test_trained.py does it with a real run."""

import json

import pytest

from rlvr_lab import (
    CodeVerifier,
    ConstraintVerifier,
    FormatVerifier,
    InputError,
    JudgeVerifier,
    MatchVerifier,
    MathVerifier,
    all_of,
    as_verifier,
    gate,
    weighted,
)
from rlvr_lab.evaluation.origin import rebuild, recipe_of
from rlvr_lab.sandbox.unsafe import UnsafeSandbox
from rlvr_lab.verifiers.identity import identify
from tests.evaluation.fakes import Guesser, edit_json, quick, stop_after

RELEASED_CARD = {
    "run": "0123456789abcdef",
    "step": 2,
    "seed": 0,
    "base_model": "org/base",
    "prompt": {"system": "Add.", "template": None, "examples": []},
    "chat_template_kwargs": {},
    "marks": [],
}


def recipe(verifier):
    return json.loads(json.dumps(recipe_of({"conditions": {"verifier": identify(verifier)}})))


def model_with(folder, **card):
    folder.mkdir()
    (folder / "rlvr_lab.json").write_text(json.dumps(RELEASED_CARD | card))
    model = Guesser()
    model.name = str(folder)
    return model


@pytest.mark.parametrize(
    "verifier",
    [
        MathVerifier(last_number=True, tolerance=0.01),
        MatchVerifier(exact=True, index_from=1),
        FormatVerifier(tags=("think", "answer"), pattern="a+"),
        ConstraintVerifier(),
        ConstraintVerifier({"max_words": 5}, partial=True),
        weighted({"right": (gate("format", "math"), 0.9), "tidy": (all_of("format", "format"), 0.1)}),
    ],
)
def test_a_built_in_verifier_is_rebuilt_with_its_settings(verifier):
    assert identify(rebuild(recipe(verifier), None)) == identify(verifier)


def test_the_sandbox_is_the_callers_and_never_the_cards():
    trained = CodeVerifier(sandbox=UnsafeSandbox(), partial=True, timeout=3, memory_mb=300)
    planted = recipe(trained)
    planted["settings"]["sandbox"] = "modal"
    rebuilt = rebuild(planted, own := UnsafeSandbox())
    assert (identify(rebuilt), rebuilt.sandbox) == (identify(trained), own)


def math(completion):
    return 1


class Lenient(MathVerifier):
    pass


@pytest.mark.parametrize(
    "verifier", [as_verifier(math), Lenient(), gate("format", math), JudgeVerifier("Secret.", model="org/m")]
)
def test_any_other_is_asked_for_whatever_its_name(verifier):
    assert recipe(verifier) == {"name": verifier.name}
    with pytest.raises(InputError, match="cannot rebuild"):
        rebuild(recipe(verifier), None)


def test_what_is_given_wins_even_if_it_is_the_default(tmp_path):
    model = model_with(tmp_path / "m", verifier=recipe(MatchVerifier()), max_tokens=32)
    for given, expected in [({}, ["match", 32]), ({"verifier": "math", "max_tokens": 256}, ["math", 256])]:
        config = quick(tmp_path / "out", model=model, dry_run=True, device="cpu", **given).config
        assert [config["verifier"], config["max_tokens"]] == expected


def test_an_old_card_opens_and_what_was_begun_without_inheriting_resumes(tmp_path, capsys):
    options = {"model": model_with(tmp_path / "m"), "audit": False}
    with pytest.raises(KeyboardInterrupt):
        quick(tmp_path / "out", watch=stop_after(1), **options)
    assert "too old to hold its verifier" in capsys.readouterr().err
    trained = {"verifier": recipe(MatchVerifier()), "max_tokens": 32}
    edit_json(tmp_path / "m" / "rlvr_lab.json", lambda card: card.update(trained))
    config = quick(tmp_path / "out", **options).config
    assert [config[name] for name in ("system", "verifier", "max_tokens")] == ["Add.", "math", 256]
