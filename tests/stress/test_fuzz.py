"""A short seeded round of the fuzzer's checks, which needs no atheris. The long round is fuzz.py."""

import random

import pytest

from tests.stress.fuzz_checks import CHECKS
from tests.stress.fuzz_seeds import JsonMutator, seeds


@pytest.fixture(scope="module")
def mutator():
    return JsonMutator()


@pytest.mark.parametrize("target", CHECKS)
def test_mutated_inputs_pass_the_checks(target, mutator, size, seed):
    chance = random.Random(seed)
    for data in seeds(target):
        for _ in range(size(5, 100)):
            CHECKS[target](data)
            data = mutator.mutate(data, chance)
