"""Stored payloads and client state keep their meaning. A missing fixture is a failure."""

import json
from base64 import b64decode

import msgpack
import pytest
from flwr.app import ConfigRecord, Context, RecordDict
from freeze import (
    DENSE_SETTINGS,
    EXCHANGES,
    LARGE,
    LARGE_SPECS,
    PAYLOADS,
    ROLE_SETTINGS,
    ROLES,
    SECURE,
    SETTINGS,
    digest,
)

import fedcomp
from fedcomp._compressors.context import Slot
from fedcomp._sync.client import ClientSession, Missed, Resumed
from fedcomp._sync.client_state import Shelf
from fedcomp._sync.downlink.message import QUESTION, read_download, read_miss
from fedcomp._sync.proposals import Ask, read_proposal
from fedcomp._sync.secagg.keys import unpack_keys
from fedcomp._sync.secagg.plan import read_masked, read_plan
from fedcomp._sync.secagg.vectors import combine
from fedcomp._sync.uplink.reader import Upload
from fedcomp._sync.uplink.reply import checked_values
from fedcomp_client import spill
from fedcomp_client.storage import state_of
from helpers import SPECS

# Commit 50161f0 wrote these messages and states, and its readers gave the values beside them.
MESSAGES = json.loads(EXCHANGES.with_name("messages-v1.json").read_text())
FROZEN = json.loads(PAYLOADS.read_text()) | json.loads(LARGE.read_text())


@pytest.mark.parametrize("spec", sorted({*SPECS, *LARGE_SPECS, *FROZEN}))
def test_payloads(spec):
    assert digest(fedcomp.decode(b64decode(FROZEN[spec]["payload"]))) == FROZEN[spec]["decoded"]


def state_with(stored):
    return state_of(Context(1, 101, {}, RecordDict({"fedcomp": ConfigRecord(stored)}), {}))


@pytest.mark.parametrize(
    ("path", "name"),
    [
        *((EXCHANGES, n) for n in SETTINGS),
        *((ROLES, n) for n in (*ROLE_SETTINGS, *DENSE_SETTINGS, "kinds")),
    ],
)
def test_exchanges_and_state(path, name):
    for frozen in json.loads(path.read_text())[name]:
        saved = {"arrays": b64decode(frozen["state"])} if frozen["state"] else {}
        memory = state_with(saved).load(Shelf.MODELS, "arrays")
        assert bool(memory.residuals) == (name == "chained" and bool(saved))
        download = read_download(b64decode(frozen["download"]), lambda _, m=memory: m.version)
        if "exact" not in frozen:  # An exchange that only settles the grid.
            proposal = read_proposal(b64decode(frozen["upload"]), download.version)
            assert proposal.norm > 0
            assert bool(proposal.masks) == (download.request.stage.ask == Ask.MASKS)
            continue
        assert digest({n: held.values() for n, held in download.version.items()}) == frozen["seen"]
        exact = fedcomp.decode(b64decode(frozen["exact"]))
        upload = Upload(
            b64decode(frozen["upload"]),
            exact,
            download.version,
            lambda _, d=download: fedcomp.from_spec(d.request.uplink),
            download.guide.fold,
        )
        assert digest({n: upload.decode(n) for n in upload.layout}) == frozen["reply"]


def test_the_second_version_has_a_fixture_of_each_new_field_and_lattice():
    last = json.loads(ROLES.read_text())["roles"][-1]
    _, _, _, (_, _, _, fields), _ = msgpack.unpackb(b64decode(last["upload"]))
    assert {6, 7, 8, 9} <= {field[0] for field in fields if isinstance(field, list)}
    held = state_with({"arrays": b64decode(last["state"])}).load(Shelf.MODELS, "arrays").version
    lattices = [tensor.lattice.field for tensor in held.values()]
    assert {field[0] for field in lattices if isinstance(field, list)} == {0, 1}


def test_sketches_and_both_folded_messages_have_a_fixture():
    frozen = json.loads(ROLES.read_text())
    sketched, folded = (
        {
            key: msgpack.unpackb(b64decode(frozen[name][-1][key]))[3]
            for key in ("download", "upload")
        }
        for name in DENSE_SETTINGS
    )
    assert sketched["upload"][2] == ["sketch"]
    way, *_, weak_lines, samples = folded["upload"][3][0]
    assert (way, bool(weak_lines), bool(samples)) == (10, True, True)
    assert folded["download"][4][0][0] == 4


def test_deltas_frames_patches_and_values_have_a_fixture():
    first, second, _ = json.loads(ROLES.read_text())["kinds"]
    fields = msgpack.unpackb(b64decode(first["upload"]))[3][3]
    assert {11, 13} <= {field[0] for field in fields}
    *_, patch, whole = msgpack.unpackb(b64decode(second["download"]))[3][4]
    assert (patch[0], type(whole[2][0])) == (5, list)
    values = checked_values(b64decode(first["values"]))
    assert digest({name: x.decode() for name, x in values.items()}) == first["decoded"]


def test_a_folded_plan_its_sums_and_deflated_keys():
    frozen = json.loads(SECURE.read_text())["folded"]
    model = fedcomp.decode(b64decode(frozen["model"]))
    plan, _ = read_plan(b64decode(frozen["plan"]), {name: x.shape for name, x in model.items()})
    sums = [x.astype(int) for x in read_masked(b64decode(frozen["masked"]), plan)[1:]]
    assert digest(combine(plan, sums, 1, model, model)[0]) == frozen["mean"]
    assert unpack_keys(b64decode(frozen["keys"])) == {"ctxts": [b"one", b"two"], "101": [b"key"]}


def test_a_question_and_the_miss_that_answers_it():
    frozen = MESSAGES["question"]
    assert b64decode(frozen["question"]) == QUESTION
    miss = read_miss(b64decode(frozen["miss"]))
    assert miss.reads == 1
    assert (
        sorted(name.hex() for name in miss.inventories["arrays"].checkpoint) == frozen["checkpoint"]
    )
    session = ClientSession(state_with({"arrays": b64decode(frozen["state"])}), 101)
    answer = session.receive({"arrays": QUESTION})
    assert isinstance(answer, Missed)
    for found in miss, read_miss(answer.payload):
        assert found.inventories["arrays"].digest.hex() == frozen["digest"]


STATES = {name: case["stored"] for name, case in MESSAGES["states"].items()}
STATES["secagg"] = MESSAGES["secagg"][-1]["stored"]


@pytest.mark.parametrize("in_files", [False, True])
@pytest.mark.parametrize("name", STATES)
def test_stored_state_opens_whole_and_is_whole_when_saved_again(name, in_files):
    stored = {key: b64decode(entry["data"]) for key, entry in STATES[name].items()}
    state = state_with(
        {k: spill.write([x], None) for k, x in stored.items()} if in_files else stored
    )
    for key, entry in STATES[name].items():
        place = Shelf.MODELS, key
        if "\0" in key:
            place = (
                (Shelf.SECAGG, "parameters")
                if name == "secagg"
                else (Shelf.PENDING_REPLIES, "arrays")
            )
        for _ in range(2):
            memory = state.load(*place)
            assert digest({n: x.values() for n, x in memory.version.items()}) == entry["model"]
            assert {
                (nonce, slot): digest({"": x})
                for nonce, residuals in memory.residuals.items()
                for slot, x in residuals.items()
            } == {(nonce, Slot(n, role)): x for nonce, n, role, x in entry["residuals"]}
            state.save(*place, memory)


def test_a_client_that_is_upgraded_while_it_holds_a_reply_goes_on_with_it():
    frozen = MESSAGES["states"]["pending"]
    state = state_with({key: b64decode(entry["data"]) for key, entry in frozen["stored"].items()})
    resumed = ClientSession(state, 101).receive({"arrays": b64decode(frozen["download"])})
    assert isinstance(resumed, Resumed)
    (held,) = [entry["model"] for key, entry in frozen["stored"].items() if key != "arrays"]
    assert digest({name: x.values() for name, x in resumed.reply["arrays"].items()}) == held


@pytest.mark.parametrize("frozen", MESSAGES["secagg"], ids=["wide", "narrow"])
def test_plans_and_masked_vectors(frozen):
    plan, received = read_plan(
        b64decode(frozen["plan"]), {name: (size,) for name, size in frozen["sizes"].items()}
    )
    terms = [str(plan.uplink), plan.round, plan.cohort, plan.unit, plan.is_wide, plan.norms]
    assert [*terms, received] == frozen["terms"]
    assert digest(plan.positions) == frozen["positions"]
    vectors = read_masked(b64decode(frozen["masked"]), plan)
    assert digest({str(i): x for i, x in enumerate(vectors)}) == frozen["vectors"]
