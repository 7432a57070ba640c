"""Tensors that stay on the server."""

from __future__ import annotations

from typing import Any

from kernelwire._tensors import resident
from kernelwire._tensors.dtypes import Array


class ResidentTensor(resident.Resident):
    """Like `kernelwire.ResidentTensor`. Views need no call, and so no await."""

    async def numpy(self) -> Array:
        return await resident.download(self)

    async def write(self, values: Any) -> None:
        await resident.write(self, values)

    async def release(self) -> None:
        await self._handle.release()

    async def __aenter__(self) -> ResidentTensor:
        return self

    async def __aexit__(self, *exception: object) -> None:
        await self.release()
