"""The weights of transformers' ResNet and ViT under timm's names, so that training can go on."""

import re
from collections import defaultdict
from collections.abc import Callable, Mapping

import torch
from torch import Tensor

_PARTS = {"convolution": ("conv", 0), "normalization": ("bn", 1)}

# transformers has renamed ViT's layers within release 5, so both names are here.
_RENAMINGS: dict[str, str | Callable[[re.Match[str]], str]] = {
    r"^timm_model\.": "",
    r"^resnet\.embedder\.embedder\.(\w+)": lambda m: f"{_PARTS[m[1]][0]}1",
    r"^resnet\.encoder\.stages\.(\d+)\.layers": lambda m: f"layer{int(m[1]) + 1}",
    r"\.layer\.(\d)\.(convolution|normalization)": lambda m: f".{_PARTS[m[2]][0]}{int(m[1]) + 1}",
    r"\.shortcut\.(convolution|normalization)": lambda m: f".downsample.{_PARTS[m[1]][1]}",
    r"^vit\.embeddings\.cls_token": "cls_token",
    r"^vit\.embeddings\.position_embeddings": "pos_embed",
    r"^vit\.embeddings\.patch_embeddings\.projection": "patch_embed.proj",
    r"^vit\.layernorm": "norm",
    r"^vit\.(layers|encoder\.layer)": "blocks",
    r"\.layernorm_before": ".norm1",
    r"\.layernorm_after": ".norm2",
    r"\.attention\.([qkv]_proj|attention\.(query|key|value))": ".attn.qkv",
    r"\.attention\.(o_proj|output\.dense)": ".attn.proj",
    r"\.intermediate\.dense": ".mlp.fc1",
    r"\.output\.dense": ".mlp.fc2",
}


def under_timm_names(state: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """Rename what is known, and join the query, key and value layers into timm's one."""
    parts = defaultdict(list)
    for name, tensor in state.items():
        for pattern, replacement in _RENAMINGS.items():
            name = re.sub(pattern, replacement, name)
        parts[name].append(tensor)
    return {name: torch.cat(each) if each[1:] else each[0] for name, each in parts.items()}
