"""The verifier that a model was trained with: what its card says of it, and making it again from that."""

from collections.abc import Callable, Mapping
from typing import Any

from rlvr_lab.errors import InputError
from rlvr_lab.verifiers import (
    CodeVerifier,
    ConstraintVerifier,
    FormatVerifier,
    GymVerifier,
    MatchVerifier,
    MathVerifier,
    Verifier,
    all_of,
    gate,
)
from rlvr_lab.verifiers.combine import Weighted

Recipe = dict[str, Any]
"""A verifier's `name`. If it is all built in, also its `settings` and the recipes of its `parts`."""

_KINDS: dict[str, Callable[..., Verifier]] = {
    "math": MathVerifier,
    "match": MatchVerifier,
    "format": FormatVerifier,
    "constraints": lambda constraints=None, **rest: ConstraintVerifier(constraints or None, **rest),
    "code": CodeVerifier,
    "gym": GymVerifier,
}
_COMBINATIONS = ("gate", "all_of", "weighted")
_NOT_ARGUMENTS = ("sandbox", "tests_sandbox", "reasoning_gym")


def recipe_of(attestation: Mapping[str, Any]) -> Recipe:
    """From a training run's attestation. Nothing of a user's own reward but its name is given away."""
    if "conditions" in attestation:
        return _recipe(attestation["conditions"]["verifier"])
    settings = dict(attestation["verifier"])  # The earliest runs hold only this, and only math's settings.
    name = settings.pop("name")
    return {"name": name} | ({"settings": settings} if name == "math" and "source" not in settings else {})


def _recipe(identity: Mapping[str, Any]) -> Recipe:
    name, parts = identity["name"], [_recipe(part) for part in identity.get("parts", ())]
    is_built_in = "code" not in identity and name in (_COMBINATIONS if parts else _KINDS)
    if not is_built_in or not all("settings" in part for part in parts):
        return {"name": name}
    settings = {key: value for key, value in identity["settings"].items() if key not in _NOT_ARGUMENTS}
    return {"name": name, "settings": settings} | ({"parts": parts} if parts else {})


def runs_code(recipe: Recipe) -> bool:
    return recipe["name"] in ("code", "gym") or any(map(runs_code, recipe.get("parts", ())))


def rebuild(recipe: Recipe, sandbox: Any) -> Verifier:
    """A card may come from anyone, so it never chooses code to run, a judge to pay for, or a sandbox."""
    try:
        return _make(recipe, sandbox)
    except (LookupError, TypeError, AttributeError):
        raise InputError(
            f"The model was trained with the verifier {recipe['name']!r}, which its record cannot rebuild. "
            "Give that one, or another, with --verifier."
        ) from None


def _make(recipe: Recipe, sandbox: Any) -> Verifier:
    name, settings = recipe["name"], recipe["settings"]
    if name not in _COMBINATIONS:
        return _KINDS[name](**settings | ({"sandbox": sandbox} if runs_code(recipe) else {}))
    parts = [_make(part, sandbox) for part in recipe["parts"]]
    if name != "weighted":
        return gate(*parts) if name == "gate" else all_of(*parts)
    weights = settings["weights"].items()
    return Weighted({label: (part, weight) for (label, weight), part in zip(weights, parts, strict=True)})
