"""Adds a fixture for each case that has none: python tests/frozen/freeze.py

Existing fixtures are never rewritten. They are what earlier releases produced.
"""

import base64
import hashlib
import json
import sys
from pathlib import Path

import ml_dtypes
import numpy as np

sys.path.insert(0, str(Path(__file__).parents[1]))

import fedcomp
from fedcomp._flower import records
from fedcomp._sync.folding.shared import SharedFold
from fedcomp._sync.opaque import Opaque
from fedcomp._sync.secagg.folded import SummedFold
from fedcomp._sync.secagg.keys import pack_keys
from fedcomp._sync.secagg.plan import Plan, write_masked, write_plan
from fedcomp._sync.secagg.vectors import combine, contribute
from fedcomp._sync.uplink.other_records import write_record
from fedcomp._sync.uplink.reply import checked_values
from helpers import SPECS, normal, suited
from lab import Lab, drift, exchange

PAYLOADS = Path(__file__).with_name("payloads-v1.json")
EXCHANGES = Path(__file__).with_name("exchanges-v1.json")
LARGE = Path(__file__).with_name("large-v1.json")
ROLES = Path(__file__).with_name("exchanges-v2.json")
SECURE = Path(__file__).with_name("secagg-v2.json")
LARGE_SPECS = [
    "topk(sparse_rate=0.3, values=entropy(bits=0.3, rounding=nearest))",
    "lowrank(bits=0.3)",
    "sketch(bits=0.7)",
]
SETTINGS = {
    "default": {},
    "lossless": {"preset": "lossless"},
    "chained": {"uplink": "feedback(inner=topk(0.8))", "downlink": "quantize(bits=3)"},
    "exact uplink": {"uplink": "raw"},
    "agreed": {"uplink": "global_rand_k_max_norm_two_scale(k=100)"},
}
ROLE_SETTINGS = {"roles": {"seed": 0}, "chained": SETTINGS["chained"]}
DENSE_SETTINGS = {"sketched": {"seed": 0}, "folded": {"seed": 0, "preset": "max"}}


def text(data):
    return base64.b64encode(data).decode()


def digest(arrays):
    summary = hashlib.sha256()
    for name, x in arrays.items():
        summary.update(f"{name} {x.dtype} {x.shape}".encode() + x.tobytes())
    return summary.hexdigest()


def model():
    return {
        "weight": normal(9, 17),
        "tied": normal(9, 17),
        "half": normal(5, 6, seed=1, dtype=ml_dtypes.bfloat16),
        "running_var": np.exp(normal(20, seed=2, scale=5, dtype=np.float64)),
        "count": np.array(7),
        "mask": normal(11) > 0,
    }


def freeze_payload(spec):
    data = fedcomp.encode({name: suited(spec, x) for name, x in model().items()}, spec, seed=0)
    return {"payload": text(data), "decoded": digest(fedcomp.decode(data))}


def freeze_large(spec):
    """Large enough to reach the coders that small tensors do not, yet few bytes."""
    x = np.tile(np.float32([1, 0, -1, 1, 1, 5, 0, 0, -1, 1]), 10_000).reshape(250, -1)
    if spec.startswith(("lowrank", "sketch")):
        x = normal(400, 6) @ normal(6, 300, seed=1) + normal(400, 300, seed=2)
    data = fedcomp.encode({"x": x}, spec, seed=0)
    return {"payload": text(data), "decoded": digest(fedcomp.decode(data))}


def model_of_roles():
    return {
        "weight": normal(20, 17),
        "uneven": normal(20, 17, seed=1) * np.float32(4) ** np.arange(-8, 9, dtype=np.float32),
        "pruned": normal(20, 17, seed=2),
        "mixed": normal(20, 17, seed=3, dtype=np.float64) ** 7,
        "shares": np.clip(normal(20, 17, seed=4), 0, 1),
        "replaced": normal(20, 17, seed=5),
        "counts": np.rint(normal(20, 17, seed=6, scale=9)),
    }


def train_roles(sent, client, call):
    nudged = {n: x * (1 + normal(*x.shape, seed=call, scale=0.02)) for n, x in sent.items()}
    return nudged | {
        "pruned": np.where(abs(sent["pruned"]) > 0.5, nudged["pruned"], 0),
        "shares": np.clip(sent["shares"] + normal(20, 17, seed=call, scale=0.02), 0, 1),
        "replaced": normal(20, 17, seed=call),
        "counts": sent["counts"] + 1,
    }


def model_of_weights():
    return {"weight": normal(40, 50), "bias": normal(40, seed=1)}


def train_weights(sent, client, call):
    """One row stands still, some are slow, and one value moves far."""
    update = normal(40, 50, seed=call, scale=0.2)
    update[0], update[3, 3] = 0, 2
    update[20:30] /= 100
    return {"weight": sent["weight"] + update, "bias": sent["bias"] + update[:, 0] / 10}


def model_of_kinds():
    text = np.frombuffer(b"tree, " * 30, np.uint8)
    return model_of_weights() | {"head": normal(40, 50, seed=2), "text": text, "ids": np.arange(99)}


def train_kinds(sent, client, call):
    """Deltas, a byte array that grows, and integers that are new."""
    deltas = {n: normal(*sent[n].shape, seed=call, scale=0.01) for n in ("weight", "bias", "head")}
    return deltas | {"text": np.append(sent["text"], sent["text"][:9]), "ids": np.arange(99 + call)}


def freeze_kinds():
    """The exchanges, and a record without a counterpart that has rounded and opaque tensors."""
    rounds = freeze_exchanges(model_of_kinds(), train_kinds, {"seed": 0})
    label = Opaque("words", "<U1", (1, 1), "numpy.ndarray").label(4)
    record = {"x": normal(40, 50), label: np.frombuffer(b"abcd", np.uint8)}
    data = write_record(record, {}, ["x"])
    decoded = {name: x.decode() for name, x in checked_values(data).items()}
    rounds[0] |= {"values": text(data), "decoded": digest(decoded)}
    return rounds


def freeze_secure():
    """A folded plan, the sums of one client's integers, and deflated keys."""
    sent = model_of_weights()
    fold = SummedFold(
        SharedFold(5, {"weight": 3}), {"weight": np.arange(90) < 2}, frozenset(["bias"])
    )
    sizes = {name: x.size for name, x in sent.items()}
    plan = Plan(
        fedcomp.from_spec("max_norm(2, k=200, rescale=true)"),
        3,
        4,
        1.0,
        False,
        [0.5, 0.1],
        sizes,
        None,
        fold,
    )
    sums = contribute(plan, train_weights(sent, 0, 1), sent, 1, 0, {})
    return {
        "plan": text(write_plan(plan, 2)),
        "model": text(fedcomp.encode(sent, "raw")),
        "masked": text(write_masked([np.zeros(1, int), *sums], plan)),
        "mean": digest(combine(plan, sums, 1, sent, sent)[0]),
        "keys": text(pack_keys({"ctxts": [b"one", b"two"], "101": [b"key"]})[1]),
    }


def train_model(sent, *ids):
    moved = drift({name: sent[name] for name in ("weight", "half")}, *ids)
    changed = {"running_var": sent["running_var"] * 0.9, "count": sent["count"] + 1}
    return {**sent, **moved, **changed, "tied": moved["weight"]}


def freeze_exchanges(exact, train, settings):
    """Record three rounds of one client: the state before, both messages and what they gave."""
    rounds = []

    def spy(message, context, call_next):
        state = context.state.get("fedcomp", {}).get("arrays", b"")
        rounds.append(
            {"state": text(state), "download": text(records.payloads(message.content)["arrays"])}
        )
        reply = call_next(message, context)
        rounds[-1]["upload"] = text(records.payloads(reply.content)["arrays"])
        return reply

    lab = Lab(train, mods=[spy, fedcomp.compression_mod])
    grid = lab.grid(**settings)
    grid._run.session.adopts = True
    for _ in range(3):
        sent, exact = exact, exchange(grid, exact, [0])[0]
        rounds[-1] |= {
            "exact": text(fedcomp.encode(sent, "raw")),
            "seen": digest(lab.seen[0][-1]),
            "reply": digest(exact),
        }
        exact = exact | grid._run.session.adopt(exact)
    return rounds


if __name__ == "__main__":
    for path, cases, freeze in (
        (PAYLOADS, SPECS, freeze_payload),
        (LARGE, LARGE_SPECS, freeze_large),
        (EXCHANGES, SETTINGS, lambda n: freeze_exchanges(model(), train_model, SETTINGS[n])),
        (
            ROLES,
            ROLE_SETTINGS,
            lambda n: freeze_exchanges(model_of_roles(), train_roles, ROLE_SETTINGS[n]),
        ),
        (
            ROLES,
            DENSE_SETTINGS,
            lambda n: freeze_exchanges(model_of_weights(), train_weights, DENSE_SETTINGS[n]),
        ),
        (ROLES, ["kinds"], lambda _: freeze_kinds()),
        (SECURE, ["folded"], lambda _: freeze_secure()),
    ):
        frozen = json.loads(path.read_text()) if path.exists() else {}
        frozen |= {case: freeze(case) for case in cases if case not in frozen}
        path.write_text(json.dumps(frozen, indent=1) + "\n")
