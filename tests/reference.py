"""Slow, plain NumPy versions of the algorithms, in float64."""

import numpy as np


def squash(vector):
    squared = np.dot(vector, vector)
    return vector * np.sqrt(squared) / (1 + squared)


def votes(children, kernel):
    """One sample's votes, (children, parents, dim). A rank-3 kernel is shared."""
    kernel = np.array(kernel, "float64")
    kernels = [kernel] * len(children) if kernel.ndim == 3 else kernel
    return np.array(
        [[child @ matrix for matrix in own] for child, own in zip(children, kernels, strict=True)]
    )


def unit(vectors):
    """The library's tiny constant keeps the slope at a zero vote finite."""
    return vectors / np.sqrt(np.sum(vectors**2, -1, keepdims=True) + 1e-7)


def dynamic_routing(votes, iterations, *, bias=None, leaky=False):
    """One sample's poses, and the couplings of the last pass."""
    children, parents, dim = votes.shape
    logits = np.zeros((children, parents))
    couplings = np.zeros((children, parents))
    poses = np.zeros((parents, dim))
    for _ in range(iterations):
        for i in range(children):
            couplings[i] = np.exp(logits[i]) / (leaky + np.exp(logits[i]).sum())
        for j in range(parents):
            total = sum(couplings[i, j] * votes[i, j] for i in range(children))
            poses[j] = squash(total if bias is None else total + bias[j])
        for i in range(children):
            for j in range(parents):
                logits[i, j] += np.dot(votes[i, j], poses[j])
    return poses, couplings


def exponential_squash(vector):
    length = np.sqrt(np.dot(vector, vector))
    return vector * (1 - np.exp(-length)) / length if length else vector


def attention_logits(votes):
    """Row sums of each parent's full (children, children) matrix of dot products."""
    _, parents, dim = votes.shape
    matrices = [votes[:, j] @ votes[:, j].T for j in range(parents)]
    return np.array([each.sum(axis=1) for each in matrices]).T / np.sqrt(dim)


def self_attention_routing(votes, *, prior=0, bias=None):
    """One sample's poses and couplings."""
    children, parents, dim = votes.shape
    logits = attention_logits(votes)
    couplings = np.exp(logits - logits.max(axis=1, keepdims=True))
    couplings /= couplings.sum(axis=1, keepdims=True)
    shares = couplings + prior
    poses = np.zeros((parents, dim))
    for j in range(parents):
        total = sum(shares[i, j] * votes[i, j] for i in range(children))
        poses[j] = exponential_squash(total if bias is None else total + bias[j])
    return poses, couplings


def deepcaps_routing(votes, iterations, *, bias=0, leaky=False, agreement="dot"):
    """One sample's poses and couplings, from (positions, children, parents, dim) votes."""
    positions, children, parents, dim = votes.shape
    logits, couplings = np.zeros((2, positions, children, parents))
    poses = np.zeros((positions, parents, dim))
    bias = np.broadcast_to(bias, (parents, dim))
    for _ in range(iterations):
        for i in range(children):
            couplings[:, i] = np.exp(logits[:, i]) / (leaky + np.exp(logits[:, i]).sum())
        for p, j in np.ndindex(positions, parents):
            poses[p, j] = squash(total := couplings[p, :, j] @ votes[p, :, j] + bias[j])
            if agreement == "cosine":
                logits[p, :, j] += unit(votes[p, :, j]) @ unit(total)
            else:
                logits[p, :, j] += votes[p, :, j] @ poses[p, j]
    return poses, couplings


def window_axis(size, kernel_size, stride, padding, dilation, *, is_sequence):
    """The number of outputs along an axis, and the number of zeros before it."""
    span = (kernel_size - 1) * dilation + 1
    if padding == "valid":
        return len(range(0, size - span + 1, stride)), 0
    outputs = len(range(0, size, stride))
    if padding == "causal":
        return outputs, span - 1
    if is_sequence:
        return outputs, (span - 1) // 2
    return outputs, max((outputs - 1) * stride + span - size, 0) // 2


def window_taps(grid, layer):
    """The output grid, and (output position, kernel offset, input position) for each tap."""
    axes = zip(grid, layer.kernel_size, layer.strides, layer.dilation_rate, strict=True)
    outputs, before = np.transpose(
        [window_axis(n, k, s, layer.padding, d, is_sequence=len(grid) == 1) for n, k, s, d in axes]
    )
    taps = []
    for position in np.ndindex(*outputs):
        for offset in np.ndindex(*layer.kernel_size):
            source = np.multiply(position, layer.strides) - before
            source += np.multiply(offset, layer.dilation_rate)
            if np.all((source >= 0) & (source < grid)):
                taps.append((position, offset, tuple(source)))
    return tuple(outputs), taps


def transposed_taps(grid, layer):
    """As `window_taps`: each input is spread over the kernel's taps."""
    spans = (np.subtract(layer.kernel_size, 1)) * layer.dilation_rate + 1
    surplus, is_same = spans - layer.strides, layer.padding == "same"
    outputs = np.multiply(grid, layer.strides) + (0 if is_same else surplus)
    taps = []
    for source in np.ndindex(*grid):
        for offset in np.ndindex(*layer.kernel_size):
            position = np.multiply(source, layer.strides) + np.multiply(offset, layer.dilation_rate)
            position -= surplus // 2 if is_same else 0
            if np.all((position >= 0) & (position < outputs)):
                taps.append((tuple(position), offset, source))
    return tuple(outputs), taps


def conv_votes(capsules, layer, *, transposed=False):
    """One sample's votes, (*output_grid, children, parents, dim)."""
    *grid, children, _ = capsules.shape
    kernel = layer.kernel.numpy()
    outputs, taps = (transposed_taps if transposed else window_taps)(grid, layer)
    result = np.zeros((*outputs, children, layer.num_capsules, layer.capsule_dim))
    for position, offset, source in taps:
        result[position] += votes(capsules[source], kernel[offset])
    return result


def primary_capsules(features, layer):
    """One sample's capsules, (*output_grid, capsules, dim)."""
    kernel = layer.kernel.numpy().astype("float64")
    outputs, taps = window_taps(features.shape[:-1], layer)
    sums = np.zeros((*outputs, kernel.shape[-1])) + (layer.bias.numpy() if layer.use_bias else 0)
    for position, offset, source in taps:
        sums[position] += features[source] @ kernel[offset]
    return np.apply_along_axis(squash, -1, sums.reshape(*outputs, -1, layer.capsule_dim))
