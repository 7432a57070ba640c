"""The messages and enum values of kernelwire.v1, by name: `proto.Graph`, `proto.DATA_TYPE_INT8`.

Generated code refuses to load on a Protobuf runtime older than its compiler, so the classes are
built from proto.binpb, a serialized descriptor set, which every runtime reads. They live in a
private pool and cannot clash with a program's own copy of the same protos.
"""

from importlib import resources
from typing import Any

from google.protobuf import any_pb2, descriptor_pb2, descriptor_pool, message_factory


def _load() -> dict[str, Any]:
    pool = descriptor_pool.DescriptorPool()
    for dependency in (any_pb2, descriptor_pb2):
        pool.AddSerializedFile(dependency.DESCRIPTOR.serialized_pb)
    serialized = resources.files("kernelwire").joinpath("proto.binpb").read_bytes()
    names: dict[str, Any] = {}
    for source in descriptor_pb2.FileDescriptorSet.FromString(serialized).file:
        file = pool.AddSerializedFile(source.SerializeToString())
        names.update(file.services_by_name)
        names.update(file.enum_types_by_name)
        for name, message in file.message_types_by_name.items():
            names[name] = message_factory.GetMessageClass(message)
        for enum in file.enum_types_by_name.values():
            names.update({value.name: value.number for value in enum.values})
    return names


globals().update(_load())


def __getattr__(name: str) -> Any:
    """Only reached for unknown names. It tells type checkers that the others exist."""
    raise AttributeError(f"kernelwire.v1 has no {name}")
