import torch
from torch import nn

from crossreel.core.models import casts


def test_weights_cast_together_give_autocasts_own_results():
    def results(together):
        torch.manual_seed(0)
        layers = nn.ModuleList(nn.Linear(4, 4, bias=n != 1) for n in range(5))
        twice, no_bias, frozen, exact, _unused = layers
        frozen.requires_grad_(False)
        chosen = casts.linear_layers(layers) if together else []
        with casts.cast_together(chosen, torch.bfloat16), torch.autocast("cpu", torch.bfloat16):
            hidden = frozen(no_bias(twice(twice(torch.randn(3, 4)))))
            with torch.autocast("cpu", enabled=False):
                out = exact(hidden.float())
        out.square().sum().backward()
        assert len(casts.linear_layers(layers)) == 5  # each has its own forward back
        return [out, *(parameter.grad for parameter in layers.parameters())]

    torch.testing.assert_close(results(True), results(False), rtol=0, atol=0)
