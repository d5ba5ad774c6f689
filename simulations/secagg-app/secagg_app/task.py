"""The model and its data, borrowed from fedcomp's digits workload."""

from flwr.app import Context
from flwr.common import NDArrays

from fedcomp_simulations.workloads.digits import Digits
from fedcomp_simulations.workloads.workload import Model, Schedule


def digits(context: Context) -> Digits:
    clients, rounds = (int(context.run_config[key]) for key in ("num-clients", "num-server-rounds"))
    return Digits(Schedule(clients, clients, rounds), seed=0)


def named(workload: Digits, parameters: NDArrays) -> Model:
    return dict(zip(workload.initial_model(), parameters, strict=True))
