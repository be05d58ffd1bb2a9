"""A Hugging Face text encoder as a backbone."""

import torch
from torch import Tensor, nn

from rsbench.core.errors import InputError
from rsbench.core.texts import decoded
from rsbench.data.tokens import PADDING, Tokeniser, from_hub


class Encoder(nn.Module):
    """Texts to the mean of their tokens' last hidden states, [B, width]."""

    def __init__(self, name: str, pretrained: bool, max_tokens: int) -> None:
        super().__init__()
        config = from_hub("AutoConfig", name)
        if config.is_encoder_decoder:
            raise InputError(f"hf:{name} also has a decoder. Choose a plain encoder, such as a BERT.")
        self.tokeniser = Tokeniser.of(from_hub("AutoTokenizer", name), config, max_tokens)
        self.filler = config.pad_token_id or 0
        if pretrained:
            self.net, loading = from_hub("AutoModel", name, output_loading_info=True)
            if missing := sorted(key for key in loading["missing_keys"] if "pooler" not in key):
                raise InputError(f"hf:{name} has no trained weights for {missing[0]}. Choose another --backbone.")
        else:
            from transformers import AutoModel

            self.net = AutoModel.from_config(config)
        self.net.float()

    def forward(self, x: Tensor) -> Tensor:
        tokens = self.tokeniser.padded(decoded(x)).to(x.device)
        real = tokens != PADDING
        states = self.net(input_ids=torch.where(real, tokens, self.filler), attention_mask=real.long())[0]
        return (states * real[:, :, None]).sum(1) / real.sum(1, keepdim=True).clamp_min(1)
