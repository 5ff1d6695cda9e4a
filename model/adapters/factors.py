"""An adapter's factors inside a weight tree: `lora_a` and `lora_b`, each with a "kernel", beside a module's own.

Since they are matrices like any other, they are placed, scanned over and multiplied as the model's own are.
"""

from flax.traverse_util import flatten_dict, unflatten_dict

from jitney.model.stacks import Weights

NAMES = ("lora_a", "lora_b")


def factors_in(weights: Weights) -> Weights:
    return _only(weights, factors=True)


def without_factors(weights: Weights) -> Weights:
    return _only(weights, factors=False)


def with_factors(weights: Weights, factors: Weights) -> Weights:
    """`factors` take the place of any that `weights` has."""
    return unflatten_dict(flatten_dict(without_factors(weights)) | flatten_dict(factors))


def _only(weights: Weights, factors: bool) -> Weights:
    leaves = flatten_dict(weights).items()
    return unflatten_dict({path: leaf for path, leaf in leaves if any(name in path for name in NAMES) == factors})
