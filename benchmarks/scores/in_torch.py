"""The problems in eager PyTorch, with its own kernel wherever it has one."""

import functools

import torch
import torch.nn.functional as F

from benchmarks.scores.problems import CAP, TEMPERATURE, WINDOW


def unmasked(q, k, v, **options):
    """Only arrays of four axes get the flash kernel."""
    return F.scaled_dot_product_attention(q[None], k[None], v[None], **options).squeeze(0)


causal = causal_bfloat16 = functools.partial(unmasked, is_causal=True)


@functools.cache
def _behind(tokens):
    return torch.arange(tokens)[:, None] - torch.arange(tokens)


@functools.cache
def _window(tokens):
    return (_behind(tokens) >= 0) & (_behind(tokens) < int(WINDOW * tokens))


def grouped_window(q, k, v):
    heads = [x.transpose(1, 2) for x in (q, k, v)]
    mixed = F.scaled_dot_product_attention(*heads, _window(q.shape[1]), enable_gqa=True)
    return mixed.transpose(1, 2)


def alibi_capped(q, k, v, slopes):
    """`scaled_dot_product_attention` has no soft cap."""
    scores, behind = q * (q.shape[-1] ** -0.5 / CAP) @ k.mT, _behind(q.shape[1]).float()
    scores.tanh_().mul_(CAP).addcmul_(slopes[:, None, None], behind, value=-1)
    return scores.masked_fill_(behind < 0, -torch.inf).softmax(-1) @ v


def cross_entropy(x, w, labels):
    return F.cross_entropy(x @ w, labels.long())


def tied_cross_entropy(x, embedding, labels):
    return cross_entropy(x, embedding.T, labels)


def contrastive(images, texts):
    logits, labels = images / TEMPERATURE @ texts.T, torch.arange(len(images))
    return (F.cross_entropy(logits, labels) + F.cross_entropy(logits.T, labels)) / 2


def nearest_neighbour(x, y):
    return torch.addmm((y**2).sum(1), x, y.T, alpha=-2).argmin(1)


def late_interaction(queries, documents):
    return torch.einsum("qid,njd->qinj", queries, documents).amax(-1).sum(1)
