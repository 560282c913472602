"""Matrix products, with the weight on either side."""

from dsource.models.rules.einsum import contraction, spell_out
from dsource.models.rules.forms import Form
from dsource.models.rules.registry import Use, rule


@rule("MatMul", "BatchMatMul", "BatchMatMulV2", "BatchMatMulV3", slots=(0, 1))
def matmul(use: Use) -> Form:
    flags = ("transpose_a", "transpose_b") if use.op.type == "MatMul" else ("adj_x", "adj_y")
    labels = [
        spell_out("..." + (axes[::-1] if use.op.get_attr(flag) else axes), tensor.shape.rank, "ABCDEFGH")
        for axes, flag, tensor in zip(("ij", "jk"), flags, use.op.inputs, strict=True)
    ]
    output = spell_out("...ik", use.gradient.shape.rank - 1, "ABCDEFGH")
    return contraction(use, weight=labels[use.slot], operand=labels[1 - use.slot], output=output)
