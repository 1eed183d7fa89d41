"""Which weights the 310P keeps in FRACTAL_NZ. A call of ``collective_rpc`` finds them all plain."""

import sys

before_the_call = []

if "torch_npu" in sys.modules:
    import torch_npu

    from vllm_fl.devices.ascend import weight_format

    def _noting(model, plain=weight_format.plain):
        named = model.named_parameters()
        before_the_call[:] = [n for n, x in named if x.is_npu and torch_npu.get_npu_format(x) == 29]
        return plain(model)

    weight_format.plain = _noting
