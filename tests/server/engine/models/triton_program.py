"""Runs in the environment of NVIDIA's tritonclient, with nothing of kernelwire's. Prints JSON.

triton_program.py descriptors
triton_program.py infer ADDRESS MODEL OUTPUT < [{input name: nested list}, ...]
"""

import json
import queue
import sys

import numpy as np
import tritonclient.grpc as triton
from tritonclient.grpc import model_config_pb2, service_pb2
from tritonclient.utils import triton_to_np_dtype


def descriptors():
    return [module.DESCRIPTOR.serialized_pb.hex() for module in (service_pb2, model_config_pb2)]


def infer(address, model, output):
    client = triton.InferenceServerClient(address)
    datatypes = {each.name: each.datatype for each in client.get_model_metadata(model).inputs}

    def to_input(name, values):
        array = np.array(values, triton_to_np_dtype(datatypes[name]))
        return triton.InferInput(name, array.shape, datatypes[name]).set_data_from_numpy(array)

    calls = [[to_input(*each) for each in call.items()] for call in json.load(sys.stdin)]
    wanted = [triton.InferRequestedOutput(output)]
    unary = [
        client.infer(model, call, outputs=wanted, request_id=str(index))
        for index, call in enumerate(calls)
    ]

    answers = queue.SimpleQueue()
    client.start_stream(lambda result, error: answers.put(error or result))
    for index, call in enumerate(calls):
        client.async_stream_infer(model, call, request_id=str(index))
    streamed = [answers.get() for _ in calls]
    client.stop_stream()

    def by_id(results):
        return {each.get_response().id: each.as_numpy(output).tolist() for each in results}

    return {
        "ready": [client.is_server_live(), client.is_server_ready(), client.is_model_ready(model)],
        "server": client.get_server_metadata().name,
        "config": client.get_model_config(model, as_json=True)["config"],
        "statistics": client.get_inference_statistics(model, as_json=True)["model_stats"][0],
        "unary": by_id(unary),
        "streamed": by_id(streamed),
    }


if __name__ == "__main__":
    json.dump({"descriptors": descriptors, "infer": infer}[sys.argv[1]](*sys.argv[2:]), sys.stdout)
