"""Writes the metadata of PyTorch's default exporter onto hand-written graphs."""


def add_signature(model, parameters=(), buffers=(), mutated=()):
    lines = [f"p_{name.replace('.', '_')}: PARAMETER target='{name}'" for name in parameters]
    lines += [f"b_{name.replace('.', '_')}: BUFFER target='{name}'" for name in buffers]
    lines += [f"new_{name}: BUFFER_MUTATION target='{name}'" for name in mutated]
    model.graph.metadata_props.add(
        key="pkg.torch.export.ExportedProgram.graph_signature", value="\n".join(lines)
    )
    return model


def add_calls(model, **calls):
    """Records a call such as `linear(%x, %p_w)` on the node that computes each named value."""
    for node in model.graph.node:
        if call := calls.get(node.output[0]):
            operation, arguments = call.split("(", 1)
            node.metadata_props.add(
                key="pkg.torch.onnx.fx_node",
                value=f"%{node.output[0]} : [num_users=1] = call_function"
                f"[target=torch.ops.aten.{operation}.default](args = ({arguments}, kwargs = {{}})",
            )
    return model


def add_folding(model, **sources):
    for name, values in sources.items():
        info = model.graph.value_info.add(name=name)
        info.metadata_props.add(key="pkg.onnxscript.optimizer.folded_from", value=repr(values))
    return model
