from itertools import product

from tests.crossed import covering


def test_every_value_is_kept_in_as_few_cases_as_the_longest_parameter_has():
    cases = [set(enumerate(values)) for values in product("abcdef", "xy", "pqr")]
    picked = [cases[at] for at in covering(cases)]
    assert set().union(*picked) == set().union(*cases)
    assert len(picked) == 6
    assert sum((1, "x") in case for case in picked) == 3
