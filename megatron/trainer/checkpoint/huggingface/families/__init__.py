"""One file for each family of Hugging Face models."""

from megatron.trainer.checkpoint.huggingface.families.gpt2 import GPT2
from megatron.trainer.checkpoint.huggingface.families.llama import LLAMA
from megatron.trainer.checkpoint.huggingface.families.megatron_bert import MEGATRON_BERT
from megatron.trainer.checkpoint.huggingface.families.mistral import MISTRAL
from megatron.trainer.checkpoint.huggingface.families.mixtral import MIXTRAL
from megatron.trainer.checkpoint.huggingface.families.qwen2 import QWEN2
from megatron.trainer.checkpoint.huggingface.families.qwen3 import QWEN3
from megatron.trainer.checkpoint.huggingface.families.qwen3_moe import QWEN3_MOE

# A model that was not imported is exported as the first of these that computes it.
FAMILIES = {
    family.model_type: family
    for family in (GPT2, LLAMA, MISTRAL, QWEN2, QWEN3, MIXTRAL, QWEN3_MOE, MEGATRON_BERT)
}
