"""The optimiser."""

from inspect import unwrap

import torch


class Adam(torch.optim.Adam):
    """torch's Adam, without the wrappers that hide its methods from `torch.compile`.

    They import the compiler, which costs each new process two seconds: more than most small fits.
    """

    add_param_group = unwrap(torch.optim.Adam.add_param_group)
    zero_grad = unwrap(torch.optim.Adam.zero_grad)
    state_dict = unwrap(torch.optim.Adam.state_dict)
    load_state_dict = unwrap(torch.optim.Adam.load_state_dict)
    step = torch.no_grad()(unwrap(torch.optim.Adam.step))

    def _accelerator_graph_capture_health_check(self) -> None:
        """No graph is captured, and asking would start CUDA even in a fit on the CPU."""
