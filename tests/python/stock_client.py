"""Fits a line with stubs that grpcio-tools generated from proto/, and none of gradpool's code."""

import sys

import grpc
import numpy as np
from gradpool.v1 import calls_pb2, service_pb2_grpc, spec_pb2, tensor_pb2


def encode(array):
    return tensor_pb2.Tensor(
        dtype=tensor_pb2.DATA_TYPE_FLOAT32, shape=array.shape, data=array.astype("<f4").tobytes()
    )


def decode(tensor):
    return np.frombuffer(tensor.data, "<f4").reshape(tensor.shape)


x = np.random.default_rng(0).normal(size=(64, 2))
y = x @ [2, -3]

with grpc.insecure_channel(sys.argv[1], options=[("grpc.enable_http_proxy", 0)]) as channel:
    stub = service_pb2_grpc.ParameterServiceStub(channel)
    optimizer = spec_pb2.Optimizer(kind=spec_pb2.OPTIMIZER_KIND_SGD, hyperparameters={"lr": 0.5})
    spec = spec_pb2.ModelSpec(variables={"w": encode(np.zeros(2))}, optimizer=optimizer)
    stub.OpenModel(calls_pb2.OpenModelRequest(name="line", spec=spec))

    now = stub.Pull(calls_pb2.PullRequest(name="line"))
    while now.step < 50:
        gradient = x.T @ (x @ decode(now.variables["w"]) - y) / len(x)
        push = calls_pb2.PushRequest(
            name="line",
            worker="stock",
            incarnation=now.incarnation,
            local_step=now.step,
            gradients={"w": tensor_pb2.Gradient(dense=encode(gradient))},
        )
        now = stub.Step(calls_pb2.StepRequest(push=push)).pull
