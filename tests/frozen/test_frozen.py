"""Stored payloads and client state keep their meaning. A missing fixture is a failure."""

import json
from base64 import b64decode

import pytest
from freeze import EXCHANGES, LARGE, LARGE_SPECS, PAYLOADS, SETTINGS, digest

import fedcomp
from fedcomp._sync.download import read_download
from fedcomp._sync.proposals import Ask, read_proposal
from fedcomp._sync.upload import Upload
from helpers import SPECS

FROZEN = json.loads(PAYLOADS.read_text()) | json.loads(LARGE.read_text())


@pytest.mark.parametrize("spec", sorted({*SPECS, *LARGE_SPECS, *FROZEN}))
def test_payloads(spec):
    assert digest(fedcomp.decode(b64decode(FROZEN[spec]["payload"]))) == FROZEN[spec]["decoded"]


@pytest.mark.parametrize("name", SETTINGS)
def test_exchanges_and_state(name):
    from flwr.app import ConfigRecord, Context, RecordDict

    from fedcomp_client import state

    for frozen in json.loads(EXCHANGES.read_text())[name]:
        saved = (
            {"fedcomp": ConfigRecord({"arrays": b64decode(frozen["state"])})}
            if frozen["state"]
            else {}
        )
        memory = state.load(Context(1, 101, {}, RecordDict(saved), {}), "arrays")
        assert bool(memory.residuals) == (name == "chained" and bool(saved))
        download = read_download(b64decode(frozen["download"]), memory.version)
        if "exact" not in frozen:  # An exchange that only settles the grid.
            proposal = read_proposal(b64decode(frozen["upload"]), download.version)
            assert proposal.norm > 0
            assert bool(proposal.masks) == (download.terms.stage.ask == Ask.MASKS)
            continue
        assert digest({n: held.values() for n, held in download.version.items()}) == frozen["seen"]
        exact = fedcomp.decode(b64decode(frozen["exact"]))
        upload = Upload(
            b64decode(frozen["upload"]),
            exact,
            download.version,
            fedcomp.from_spec(download.terms.uplink),
        )
        assert digest({n: upload.decode(n) for n in upload.layout}) == frozen["reply"]


MESSAGES = json.loads(EXCHANGES.with_name("messages-v1.json").read_text())


def test_a_question_and_the_miss_that_answers_it():
    from fedcomp._sync.download import QUESTION, read_miss

    frozen = MESSAGES["question"]
    assert b64decode(frozen["question"]) == QUESTION
    held = read_miss(b64decode(frozen["miss"]))[0]["arrays"]
    assert held.digest.hex() == frozen["digest"]
    assert sorted(name.hex() for name in held.checkpoint) == frozen["checkpoint"]


@pytest.mark.parametrize("frozen", MESSAGES["secagg"], ids=["wide", "narrow"])
def test_plans_and_masked_vectors(frozen):
    from fedcomp._secure.plan import read_masked, read_plan

    plan, received = read_plan(b64decode(frozen["plan"]), frozen["sizes"])
    terms = [str(plan.uplink), plan.round, plan.cohort, plan.unit, plan.is_wide, plan.norms]
    assert [*terms, received] == frozen["terms"]
    assert digest(plan.positions) == frozen["positions"]
    vectors = read_masked(b64decode(frozen["masked"]), plan)
    assert digest({str(i): x for i, x in enumerate(vectors)}) == frozen["vectors"]
