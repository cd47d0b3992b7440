"""Group capsules in plain NumPy loops, with SO(2) poses as complex numbers."""

import itertools

import numpy as np
from scipy.signal import correlate2d
from scipy.special import expit


def as_complex(poses):
    poses = np.asarray(poses, "float64")
    return poses[..., 0] + 1j * poses[..., 1]


def as_pairs(poses):
    return np.stack([poses.real, poses.imag], -1)


def unit(z):
    return z / abs(z) if abs(z) > 1e-4 else 0j


def primary(grey):
    """Takes one image of (height, width)."""
    kernel = np.array([[-1, 0, 1], [-2, 0, 2], [-1, 0, 1]])
    z = correlate2d(grey, kernel, "same") + 1j * correlate2d(grey, kernel.T, "same")
    poses = np.vectorize(unit)(z)
    return poses, abs(z) * abs(poses)


def route(votes, activations, iterations, alpha, beta):
    """Takes one parent's votes, and returns its pose, its activation and the last weights."""
    if not activations.any():
        return 0j, 0.0, activations

    def similarity(pose):
        return (1 + (pose.conjugate() * votes).real) / 2

    pose = unit(activations @ votes / activations.sum())
    for _ in range(iterations):
        weights = similarity(pose) * activations
        pose = unit(weights @ votes / activations.sum())
    agreement = similarity(pose) @ weights / np.count_nonzero(activations)
    return pose, expit(alpha * agreement + beta - 1), weights


def conv_capsules(poses, activations, angles_of, side, stride, **routing):
    """Takes one sample. `angles_of` maps aligned cells to (types * parents,) angles."""
    steps = np.linspace(-1, 1, side)
    rows = []
    for top in range(0, poses.shape[0] - side + 1, stride):
        rows.append([])
        for left in range(0, poses.shape[1] - side + 1, stride):
            window = np.s_[top : top + side, left : left + side]
            means = np.array([unit(each) for each in poses[window].sum((0, 1))])
            votes = []
            for y, x in itertools.product(range(side), repeat=2):
                aligned = means.conjugate() * (steps[x] + 1j * steps[y])
                angles = angles_of(as_pairs(aligned).ravel()).reshape(len(means), -1)
                votes.extend(poses[window][y, x][:, None] * np.exp(1j * angles))
            children = activations[window].ravel()
            rows[-1].append([route(each, children, **routing)[:2] for each in np.array(votes).T])
    rows = np.array(rows)
    return rows[..., 0], rows[..., 1].real


def steerable_terms(size, is_vote, powers=(-1, 0, 1, 2)):
    """Yields the power of the pose, the ring and the phase that each weight multiplies."""
    steps = np.arange(size) - (size - 1) / 2
    distances = np.hypot(steps, steps[:, None])
    for power in powers:
        frequency = abs(is_vote - power)
        for radius in steps[(steps >= frequency / 2) & (steps <= max(2, steps[-1] - 1))]:
            ring = np.exp(-((distances - radius) ** 2) / 0.72) * (
                (distances > 0) | (frequency == 0)
            )
            for phase in (1, 1j) if is_vote or power else (1,):
                yield power, ring / np.linalg.norm(ring), phase


def steerable_capsule(poses, activations, kernel, iterations):
    """Takes one window and one parent's weights. Returns z and the evidence.

    Each child votes by itself here, from its place relative to its own pose.
    """
    size, types = len(poses), poses.shape[2]
    terms = [(True, *each) for each in steerable_terms(size, True)]
    terms += [(False, *each) for each in steerable_terms(size, False, (0, 1, 2))]
    votes, evidence = np.zeros(types, complex), 0.0
    for y, x, child in np.ndindex(poses.shape):
        pose, offset = poses[y, x, child], complex(x - (size - 1) / 2, y - (size - 1) / 2)
        if not activations[y, x, child]:
            continue
        angle = np.angle(pose.conjugate() * offset) if offset else 0.0
        for weight, (is_vote, power, ring, phase) in zip(kernel[:, child], terms, strict=True):
            term = weight * phase * ring[y, x] * np.exp(1j * (is_vote - power) * angle)
            if is_vote:
                votes[child] += activations[y, x, child] * pose * term
            else:
                evidence += activations[y, x, child] * term.real
    z = votes.sum()
    for _ in range(iterations):
        z = sum(each * (1 + (unit(z).conjugate() * unit(each)).real) / 2 for each in votes)
    return z, evidence


def pose_aligned_conv(features, poses, kernel, side):
    """Takes one sample, and leaves out the bias and the activations."""
    (height, width, types), (points, _, _, filters) = poses.shape, kernel.shape
    reach, centre = side // 2, (points - 1) / 2
    padded = np.pad(features, [(reach, reach), (reach, reach), (0, 0)])
    out = np.zeros((height, width, filters))
    offsets = list(itertools.product(range(-reach, reach + 1), repeat=2))
    for y, x, j, (dy, dx) in itertools.product(
        range(height), range(width), range(filters), offsets
    ):
        u = unit(poses[y, x, j // (filters // types)]).conjugate() * (dx + 1j * dy)
        u = u * centre / (reach * np.sqrt(2))
        rows, columns = (
            np.maximum(0, 1 - abs(centre + each - np.arange(points))) for each in (u.imag, u.real)
        )
        pixel = padded[y + reach + dy, x + reach + dx]
        out[y, x, j] += np.einsum("s,t,stc,c", rows, columns, kernel[..., j], pixel)
    return out
