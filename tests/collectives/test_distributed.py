from hypothesis import given, settings
from hypothesis import strategies as st

from poprep_collectives.grouping import divisors
from poprep_collectives.transport import share
from tests.collectives.problems import check_rank, problems
from tests.threaded_ranks import on_threaded_ranks


@settings(max_examples=200)
@given(st.data(), st.sampled_from([1, 2, 5, 6, 8, 12, 14]))
def test_collectives_match_their_definitions_on_any_rank_count(data, replicas):
    problem, ranks = data.draw(problems(replicas)), data.draw(st.sampled_from(divisors(replicas)))
    on_threaded_ranks(lambda transport: check_rank(problem, transport), ranks)


def test_share_carries_short_and_long_values():
    values = {0: "short", 1: ["é" * 2000], 2: None}
    assert on_threaded_ranks(lambda t: share(t, values[t.rank], range(3), "test"), 3) == [values] * 3
