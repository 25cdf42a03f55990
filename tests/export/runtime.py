"""An exported model in onnxruntime."""

import numpy as np
import onnx
import onnxruntime

import ggnet as gg
from ggnet.base import tree

TYPES = {"float": np.float32, "double": float, "int32": np.int32, "bool": bool, "string": object}


class Session:
    """The file has passed ONNX's checker."""

    def __init__(self, model, folder, **options):
        self.path = folder / "model.onnx"
        gg.export_onnx(model, self.path, **options)
        onnx.checker.check_model(self.path, full_check=True)
        self.file = onnx.load(self.path, load_external_data=False)
        self.ops = {node.op_type for node in self.file.graph.node}
        settings = onnxruntime.SessionOptions()
        settings.intra_op_num_threads, settings.log_severity_level = 1, 4
        self.session = onnxruntime.InferenceSession(self.path, settings)
        self.inputs, self.outputs = self.session.get_inputs(), self.session.get_outputs()

    def __call__(self, x):
        values = [x[one.name] for one in self.inputs] if isinstance(x, dict) else tree.leaves(x)
        typed = (np.asarray(value, TYPES[one.type[7:-1]]) for one, value in zip(self.inputs, values, strict=True))
        return self.session.run(None, {one.name: value for one, value in zip(self.inputs, typed, strict=True)})
