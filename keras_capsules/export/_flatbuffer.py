"""Reads the ops out of a TFLite file."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Op:
    """One operation in a file.

    Attributes:
        name: Its builtin name, such as CONV_2D.
        touches_float: Whether any of its inputs or outputs is floating point.
    """

    name: str
    touches_float: bool


def read_ops(content: bytes) -> list[Op]:
    from ai_edge_litert import schema_py_generated as schema

    names = {code: name for name, code in vars(schema.BuiltinOperator).items() if name.isupper()}
    floats = {code for name, code in vars(schema.TensorType).items() if "FLOAT" in name}
    model = schema.ModelT.InitFromPackedBuf(content, 0)
    ops = []
    for graph in model.subgraphs:
        for operator in graph.operators or []:
            code = model.operatorCodes[operator.opcodeIndex]
            # An index of -1 marks an optional input that is absent.
            tensors = [index for index in [*operator.inputs, *operator.outputs] if index >= 0]
            ops.append(
                Op(
                    names[max(code.builtinCode, code.deprecatedBuiltinCode)],
                    any(graph.tensors[index].type in floats for index in tensors),
                )
            )
    return ops
