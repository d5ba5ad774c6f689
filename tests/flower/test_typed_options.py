"""Options as they come out of a run config or a shell."""

import pytest
from flwr.serverapp.strategy import FedAvg

import fedcomp
from fedcomp._session.config import Config
from helpers import small_model
from lab import FIRST, Lab, exchange


@pytest.mark.parametrize(
    ("option", "typed", "meant"),
    [
        ("preset", [" MAX ", "'max'", '"Max"'], "max"),
        ("uplink", [" TopK ( Sparse-Rate = 99.5% ) ", "'topk(9.95e-1)'"], "topk(0.995)"),
        ("uplink", ["", " ", "''"], None),
        ("preset", [""], "balanced"),
        ("ratio", ["100", " 1e2 ", "100x", "100 X", "'100'", 100.0], 100),
        ("max_upload_bytes", ["2000", "2e3", "2 kB", "0.002MB", "2_000", 2000.0], 2000),
        ("max_upload_bytes", [""], None),
    ],
)
def test_typed_options_mean_the_same(option, typed, meant):
    def traffic(value):
        grid = Lab(nodes=1).grid(**{option: value})
        exchange(grid, small_model(), [0])
        return grid.traffic

    assert all(traffic(value) == traffic(meant) for value in typed)


@pytest.mark.parametrize(
    ("option", "typed", "cause"),
    [
        ("preset", "balance", "did you mean balanced"),
        ("preset", "topk", "the choices are lossless, balanced, max, off"),
        ("ratio", "99%", "ratio must be a number from 1 to 10000, not '99%'"),
        ("ratio", "nan", "ratio must be"),
        ("ratio", "1e-2", "from 1 to 10000"),
        ("max_upload_bytes", "2 parsecs", "max_upload_bytes must be a number"),
        ("uplink", "topk(sparse_rate=99)", "uplink: sparse_rate must be"),
        ("uplink", "quantize bits=4", "'bits' is not the end"),
        ("uplink", "Max", "'max' is a preset"),
        ("downlink", "lossless", "'lossless' is a preset"),
        ("downlink", 4, "downlink: expected a Compressor"),
    ],
)
def test_wrong_options_name_the_cause(option, typed, cause):
    with pytest.raises((ValueError, TypeError), match=cause):
        fedcomp.CompressedStrategy(FedAvg(), **{option: typed})


def test_a_node_may_give_its_cap_with_a_unit():
    lab = Lab(nodes=1)
    lab.federation.contexts[FIRST].node_config["fedcomp-max-upload-bytes"] = "1.5 kB"
    exchange(grid := lab.grid(), small_model(), [0])
    assert 1000 < grid.traffic.bytes_up <= 1500


@pytest.mark.parametrize(
    ("typed", "clean"),
    [
        ({"uplink": "FP16"}, {"uplink": "float16"}),
        ({"downlink": "int8"}, {"downlink": "quantize(bits=8)"}),
        ({"max_upload_bytes": "1.5M"}, {"max_upload_bytes": 1_500_000}),
        ({"max_upload_bytes": "50,000"}, {"max_upload_bytes": 50_000}),
        *(({"ratio": text}, {"ratio": 101}) for text in ("101:1", "1 : 101", "x101")),
    ],
)
def test_everyday_spellings(typed, clean, caplog):
    assert Config.build(**typed) == Config.build(**clean)
    assert not caplog.text


@pytest.mark.parametrize(
    ("typed", "warning"),
    [
        ({"uplink": "feedback(topk(0.01))"}, "write sparse_rate=0.99"),
        ({"max_upload_bytes": "50.000"}, "read as 50 bytes"),
        ({"max_upload_bytes": 50.000}, "read as 50 bytes"),
        ({"max_upload_bytes": "5 Mb"}, "read as 5,000,000 bytes, not as bits"),
    ],
)
def test_an_ambiguous_option_says_how_it_was_read(typed, warning, caplog):
    Config.build(**typed)
    assert warning in caplog.text
