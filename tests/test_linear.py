"""Both fp32 matmul backends, regardless of which one this CPU selects."""

import pytest
import torch

from negaposi_recipe.ops import linear


@pytest.mark.parametrize("onednn", [False, True] if torch.backends.mkl.is_available() else [False])
@pytest.mark.parametrize("rows", [1, 7, 130])
def test_a_layer_and_its_gradients_match_those_in_float64(onednn, rows, monkeypatch):
    monkeypatch.setattr(linear, "USE_ONEDNN", onednn)
    torch.manual_seed(rows)
    x, weight, bias = inputs = [torch.randn(shape, requires_grad=True) for shape in ((rows, 24), (40, 24), (40,))]
    grad = torch.randn(rows, 40)
    exact = x.double() @ weight.double().T + bias.double()
    expected = exact.float(), *torch.autograd.grad(exact, inputs, grad.double())
    result = linear.apply_linear(x, weight, bias)
    actual = result, *torch.autograd.grad(result, inputs, grad)
    torch.testing.assert_close(actual, expected, atol=1e-4, rtol=1e-5)
    without_autograd = (
        linear.linear_no_grad(x, weight, bias),
        linear.compute_weight_gradient(grad, x.detach(), weight.detach()),
    )
    torch.testing.assert_close(without_autograd, (expected[0], expected[2]), atol=1e-4, rtol=1e-5)
