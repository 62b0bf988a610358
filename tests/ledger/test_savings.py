"""The call that was not made, for an original of 50,000 tokens that is compacted to 20,000."""

from dataclasses import replace

import pytest

from proxy.ledger.costs import Comparison, counterfactual, priced
from proxy.ledger.rows import Labels, Result, SentPrompt, build_row
from proxy.settings import ModelSettings, Settings
from proxy.upstream.catalogue import Catalogue
from proxy.upstream.prices import Prices
from proxy.wire.reply import Reply, Usage

STEADY = Comparison(50_000, 20_000, fixed_tokens=5000, new_tokens=1000, switched=False, cache_warm=True)
SWITCHED = replace(STEADY, switched=True)


@pytest.mark.parametrize(
    ("billed", "sizes", "expected"),
    [
        pytest.param(Usage(1000, 19_000), STEADY, Usage(1000, 49_000), id="both find the cache"),
        pytest.param(Usage(20_000), STEADY, Usage(50_000), id="neither does"),
        pytest.param(Usage(15_000, 5000), SWITCHED, Usage(1000, 49_000), id="only the original does"),
        pytest.param(Usage(20_000), replace(SWITCHED, cache_warm=False), Usage(50_000), id="it has expired"),
        pytest.param(Usage(3, 19_000, 997), STEADY, Usage(3, 49_000, 997), id="writes are billed"),
        pytest.param(Usage(2000, 38_000), STEADY, Usage(2000, 98_000), id="the provider counts double"),
        pytest.param(Usage(1000, 49_000), replace(STEADY, shadow=True), Usage(1000, 19_000), id="shadow"),
        pytest.param(
            Usage(1000, 49_000),
            replace(SWITCHED, shadow=True, summary_tokens=900),
            Usage(15_000, 65_000, output_tokens=900),
            id="shadow pays for its summary",
        ),
        pytest.param(Usage(), STEADY, None, id="nothing was billed"),
        pytest.param(Usage(50_000), replace(STEADY, compacted_tokens=50_000), None, id="nothing was removed"),
    ],
)
def test_the_other_prompt_is_billed_with_its_cache(billed, sizes, expected):
    assert counterfactual(billed, sizes) == expected


@pytest.mark.parametrize(
    ("purpose", "billed", "sizes", "saved_nanos"),
    [
        ("client", Usage(1000, 19_000), STEADY, 30_000 * 100),
        ("client", Usage(15_000, 5000), SWITCHED, 44_000 * 100 - 14_000 * 1000),
        ("summary", Usage(1000, output_tokens=100), None, -(1000 * 1000 + 100 * 8000)),
    ],
)
def test_savings_are_net_of_rewrites_and_summaries(tmp_path, purpose, billed, sizes, saved_nanos):
    rates = ModelSettings(input_usd_per_mtok=1, cache_read_usd_per_mtok="0.1", output_usd_per_mtok=8)
    prices = Prices(Settings(models={"*": rates}), Catalogue(tmp_path))
    row = build_row(
        Labels(id="a", at_ms=0, purpose=purpose, request_model="any"),
        SentPrompt(),
        Result("ok", 200, reply=Reply(usage=billed)),
        counterfactual=sizes and counterfactual(billed, sizes),
    )
    assert priced(row, prices).saved_nanos == saved_nanos
