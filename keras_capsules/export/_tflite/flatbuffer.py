"""Reading and writing the bytes of a TFLite file."""

import functools
import io
import struct
import zipfile
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from keras_capsules.export._tflite.graph import ETHOS_U_OP, Graph, Op, QuantizationParams, Value
from keras_capsules.export._tflite.versions import op_version

SIGNATURE = "serving_default"

# Kernels read weights in place, with vector instructions.
_ALIGNMENT = 16
_LARGEST_SHORT_CODE = 127


@dataclass
class File:
    """A file's main graph, the bodies of its loops and branches, its metadata and its labels."""

    graph: Graph
    bodies: list[Graph] = field(default_factory=list)
    metadata: Mapping[str, bytes] = field(default_factory=dict)
    attachments: Mapping[str, bytes] = field(default_factory=dict)

    @property
    def ops(self) -> list[Op]:
        return [op for graph in (self.graph, *self.bodies) for op in graph.ops]


def read(content: bytes) -> File:
    model = _schema().ModelT.InitFromPackedBuf(content, 0)
    signatures = {each.subgraphIndex: each for each in model.signatureDefs or []}
    main, *bodies = (
        _read_graph(model, graph, signatures.get(index))
        for index, graph in enumerate(model.subgraphs)
    )
    return File(main, bodies, _metadata_of(model))


def read_metadata(content: bytes) -> dict[str, bytes]:
    return _metadata_of(_schema().ModelT.InitFromPackedBuf(content, 0))


def is_compiled_for_npu(content: bytes) -> bool:
    """True for a whole file that Vela wrote, which LiteRT cannot run."""
    try:
        return ETHOS_U_OP.encode() in content and ETHOS_U_OP in (x.name for x in read(content).ops)
    except (AttributeError, IndexError, KeyError, TypeError, ValueError, struct.error):
        return False


def write(file: File) -> bytes:
    stream = io.BytesIO(_Writer(file).content())
    if file.attachments:
        # The metadata standard appends its files as a ZIP archive, without compression.
        with zipfile.ZipFile(stream, "a") as archive:
            for name, content in file.attachments.items():
                archive.writestr(zipfile.ZipInfo(name), content)
    return stream.getvalue()


def numbered(graph: Graph) -> dict[Value, int]:
    """Returns each tensor's index in the written file."""
    inner = (each for op in graph.ops for each in op.tensors)
    values = dict.fromkeys([*graph.inputs.values(), *inner, *graph.outputs.values()])
    return {value: index for index, value in enumerate(values)}


def _read_graph(model: Any, graph: Any, signature: Any) -> Graph:
    values = [_read_value(model, each) for each in graph.tensors]
    ends = [
        {str(place): values[index] for place, index in enumerate(indices)}
        for indices in (graph.inputs, graph.outputs)
    ]
    if signature is not None:
        ends = [
            {each.name.decode(): values[each.tensorIndex] for each in side}
            for side in (signature.inputs, signature.outputs)
        ]
    ops = []
    for op in graph.operators or []:
        code = model.operatorCodes[op.opcodeIndex]
        name = _names("BuiltinOperator")[max(code.builtinCode, code.deprecatedBuiltinCode)]
        inputs, outputs = (
            [values[index] if index >= 0 else None for index in (() if side is None else side)]
            for side in (op.inputs, op.outputs)
        )
        options = op.builtinOptions or op.builtinOptions2
        name = code.customCode.decode() if name == "CUSTOM" else name
        layer = next((each.name.rpartition("/")[0] for each in outputs if each), None) or None
        ops.append(Op(name, inputs, outputs, options, code.version, layer))  # type: ignore[arg-type]
    return Graph(ends[0], ends[1], ops)


def _read_value(model: Any, tensor: Any) -> Value:
    sizes = tensor.shape if tensor.shapeSignature is None else tensor.shapeSignature
    shape = () if sizes is None else tuple(map(int, sizes))
    dtype = _names("TensorType")[tensor.type].lower()
    data = model.buffers[tensor.buffer].data
    if data is not None and dtype in np.sctypeDict:
        data = data.view(dtype).reshape(shape)
    quantization, given = None, tensor.quantization
    if given is not None and given.scale is not None:
        quantization = QuantizationParams(given.scale, given.zeroPoint, given.quantizedDimension)
    return Value((tensor.name or b"").decode(), shape, dtype, data, quantization, tensor.isVariable)


def _metadata_of(model: Any) -> dict[str, bytes]:
    found = {each.name.decode(): model.buffers[each.buffer].data for each in model.metadata or []}
    return {name: bytes(data) for name, data in found.items() if data is not None}


class _Writer:
    def __init__(self, file: File) -> None:
        self._file = file
        # The first buffer stands for no data.
        self._buffers: dict[bytes, int] = {b"": 0}
        self._versions: dict[str, int] = {}
        for op in file.ops:
            self._versions[op.name] = max(op_version(op), self._versions.get(op.name, 1))

    def content(self) -> bytes:
        import flatbuffers

        file = self._file
        model = _new(
            "Model",
            version=3,
            description="keras_capsules",
            operatorCodes=[self._code(*each) for each in self._versions.items()],
            subgraphs=[self._graph(each) for each in (file.graph, *file.bodies)],
            signatureDefs=[self._signature(file.graph)],
            metadata=[
                _new("Metadata", name=name, buffer=self._buffer(data))
                for name, data in file.metadata.items()
            ],
        )
        model.buffers = [_AlignedBuffer(each) for each in self._buffers]
        builder = flatbuffers.Builder()
        builder.Finish(model.Pack(builder), b"TFL3")
        return bytes(builder.Output())

    def _code(self, name: str, version: int) -> Any:
        code = getattr(_schema().BuiltinOperator, name)
        short = min(code, _LARGEST_SHORT_CODE)
        return _new("OperatorCode", builtinCode=code, deprecatedBuiltinCode=short, version=version)

    def _graph(self, graph: Graph) -> Any:
        numbers = numbered(graph)
        return _new(
            "SubGraph",
            tensors=[self._tensor(each) for each in numbers],
            inputs=[numbers[each] for each in graph.inputs.values()],
            outputs=[numbers[each] for each in graph.outputs.values()],
            operators=[self._operator(each, numbers) for each in graph.ops],
        )

    def _operator(self, op: Op, numbers: Mapping[Value, int]) -> Any:
        kind = "NONE" if op.options is None else type(op.options).__name__.removesuffix("T")
        # The schema's `BuiltinOptions` union is full, so newer ops use `BuiltinOptions2`.
        suffix = "" if hasattr(_schema().BuiltinOptions, kind) else "2"
        kinds = getattr(_schema(), f"BuiltinOptions{suffix}")
        return _new(
            "Operator",
            opcodeIndex=list(self._versions).index(op.name),
            inputs=[numbers.get(each, -1) for each in op.inputs],
            outputs=[numbers[each] for each in op.outputs],
            **{
                f"builtinOptions{suffix}Type": getattr(kinds, kind),
                f"builtinOptions{suffix}": op.options,
            },
        )

    def _tensor(self, value: Value) -> Any:
        stored = None
        if (quantization := value.quantization) is not None:
            scale = np.atleast_1d(quantization.scale).astype("float32")
            # The converter's weights have a zero point for each channel, and keep their form.
            if np.ndim(quantization.zero_point) == 0 and (scale == scale[0]).all():
                scale = scale[:1]
            stored = _new(
                "QuantizationParameters",
                scale=scale,
                zeroPoint=np.broadcast_to(quantization.zero_point, scale.shape).astype("int64"),
                quantizedDimension=quantization.axis,
            )
        return _new(
            "Tensor",
            name=value.name or None,
            shape=[abs(size) for size in value.shape],
            shapeSignature=list(value.shape) if -1 in value.shape else None,
            hasRank=True,
            type=getattr(_schema().TensorType, value.dtype.upper()),
            buffer=0 if value.data is None else self._buffer(value.data.tobytes()),
            quantization=stored,
            isVariable=value.is_variable,
        )

    def _signature(self, graph: Graph) -> Any:
        numbers = numbered(graph)
        inputs, outputs = (
            [_new("TensorMap", name=name, tensorIndex=numbers[side[name]]) for name in side]
            for side in (graph.inputs, graph.outputs)
        )
        return _new("SignatureDef", inputs=inputs, outputs=outputs, signatureKey=SIGNATURE)

    def _buffer(self, data: bytes) -> int:
        return self._buffers.setdefault(data, len(self._buffers))


@dataclass(frozen=True)
class _AlignedBuffer:
    """The schema's own Python class ignores the alignment that the schema asks for."""

    data: bytes

    def Pack(self, builder: Any) -> Any:
        builder.Prep(_ALIGNMENT, len(self.data))
        return _new("Buffer", data=np.frombuffer(self.data, "uint8") if self.data else None).Pack(
            builder
        )


def _new(kind: str, **fields: Any) -> Any:
    made = getattr(_schema(), f"{kind}T")()
    vars(made).update(fields)
    return made


@functools.cache
def _names(enumeration: str) -> dict[int, str]:
    members = vars(getattr(_schema(), enumeration))
    return {code: name for name, code in members.items() if name.isupper()}


def _schema() -> Any:
    from ai_edge_litert import schema_py_generated

    return schema_py_generated
