"""The flags of Megatron-LM, up to megatron-core 0.21, that this trainer does not follow, by subject.

A flag that takes a value ends in `=`, followed by Megatron-LM's default if it has one.
"""

from collections.abc import Sequence
from typing import NamedTuple


class _Subject(NamedTuple):
    reason: str
    flags: str


class Entry(NamedTuple):
    reason: str
    takes_value: bool
    default: str  # as a script that prints all of Megatron's settings writes it


# These bear on no result: they choose among implementations, or what is logged. Each entry says what holds here.
_WITHOUT_EFFECT = [
    _Subject(
        "--attention-backend chooses attention's kernel, and the banner names it",
        """
        --use-flash-attn --no-masked-softmax-fusion --attention-softmax-in-fp32 --no-query-key-layer-scaling
        --apply-query-key-layer-scaling
        """,
    ),
    _Subject(
        "one rank orthogonalizes each matrix, in batches of one shape and with torch's own GEMMs",
        """
        --muon-ns-batch-size=1 --muon-use-syrk --muon-no-concurrent-groups --layer-wise-param-layout=padded
        """,
    ),
    _Subject(
        "context parallelism always trades heads for tokens, as with a2a",
        """
        --cp-comm-type=
        """,
    ),
    _Subject(
        "experts always use our own all-to-all, and grouped GEMMs where torch has them",
        """
        --moe-token-dispatcher-type= --moe-flex-dispatcher-backend= --moe-enable-deepep --moe-deepep-num-sms=
        --moe-grouped-gemm --moe-use-legacy-grouped-gemm --moe-permute-fusion --moe-router-fusion
        --moe-router-padding-for-fp8 --moe-router-padding-for-quantization --moe-shared-expert-overlap
        --overlap-moe-expert-parallel-comm --overlap-dispatch-backward-with-experts-wgrad
        --ep-overlap-early-attn-memory-release --high-priority-a2a-comm-stream --use-grouped-gemm-for-shared-expert
        --moe-megakernel-backend= --use-grouped-gemm-for-dense-mlp --no-moe-grouped-gemm --disable-moe-grouped-gemm
        --moe-use-grouped-tensor --moe-permute-fusion-into-hybridep --moe-hybridep-pad-uneven-dispatch-inputs
        --no-moe-router-aux-loss-fusion --disable-moe-router-aux-loss-fusion --moe-flex-dispatcher-num-sms=
        --moe-hybridep-num-sms= --moe-hybridep-num-blocks-permute= --moe-hybridep-num-blocks-unpermute=
        --moe-hybridep-num-sms-preprocessing= --moe-hybridep-routing-map-mode= --moe-ncclep-zero-copy
        --moe-megakernel-backend-config=
        """,
    ),
    _Subject(
        "the model is always Megatron Core's",
        """
        --use-mcore-models
        """,
    ),
    _Subject(
        "the data's format is read from its .idx file",
        """
        --data-impl= --no-mmap-bin-files --mmap-warmup
        """,
    ),
    _Subject(
        "attention masks are made only where they are needed",
        """
        --no-create-attention-mask-in-dataloader
        """,
    ),
    _Subject(
        "the layers choose their own fused kernels",
        """
        --no-gradient-accumulation-fusion --no-bias-gelu-fusion --no-bias-swiglu-fusion --no-rope-fusion
        --no-persist-layer-norm --cross-entropy-loss-fusion --cross-entropy-fusion-impl= --flash-attention-version=
        --use-fused-weighted-squared-relu --fused-residual-rmsnorm --use-transformer-engine-op-fuser --rmsnorm-impl=
        --cuda-graph-warmup-steps= --use-te-activation-func --onnx-safe= --triton-autotune-mode=
        --triton-autotune-modules= --triton-autotune-config-invariant= --triton-autotune-table-path=
        --triton-autotune-record-path= --triton-autotune-on-miss= --triton-autotune-verify-every=
        --triton-autotune-verify-strict --triton-autotune-enumerate-autotuners --triton-autotune-chaos
        --triton-autotune-block-sizes= --disable-jit-fuser --enable-experimental
        """,
    ),
    _Subject(
        "the layers overlap their own collectives",
        """
        --no-async-tensor-model-parallel-allreduce --tp-comm-overlap --no-scatter-gather-tensors-in-pipeline
        --pipeline-model-parallel-comm-backend= --hierarchical-context-parallel-sizes= --no-tp-comm-bulk-wgrad
        --disable-tp-comm-bulk-wgrad --no-tp-comm-bulk-dgrad --disable-tp-comm-bulk-dgrad --no-tp-comm-overlap-ag
        --disable-tp-comm-overlap-ag --no-tp-comm-overlap-rs --disable-tp-comm-overlap-rs --tp-comm-overlap-rs-dgrad
        --no-tp-comm-split-ag --disable-tp-comm-split-ag --no-tp-comm-split-rs --disable-tp-comm-split-rs
        --tp-comm-bootstrap-backend= --delay-wgrad-compute --use-ring-exchange-p2p --defer-embedding-wgrad-compute
        --wgrad-deferral-limit= --overlap-p2p-communication-warmup-flush --attention-cp-layout=
        --no-clone-scatter-output-in-embedding --disable-clone-scatter-output-in-embedding --symmetric-ar-type=
        --tp-comm-overlap-cfg=
        """,
    ),
    _Subject(
        "gradients are reduced in this trainer's own buckets",
        """
        --DDP-impl= --no-contiguous-buffers-in-local-ddp --ddp-average-in-collective --no-align-grad-reduce
        --no-align-param-gather --ddp-pad-buckets-for-high-nccl-busbw --reuse-grad-buf-for-mxfp8-param-ag
        --disable-align-grad-reduce --ddp-num-buckets= --overlap-param-gather-with-optimizer-step
        --megatron-fsdp-version= --overlap-outer-communication --hfsdp-param-gather-overlap
        --no-megatron-fsdp-padded-shards --megatron-fsdp-enable-fine-grained-param-gather
        --megatron-fsdp-max-pool-double-buffer --fsdp-db-use-persist-buf-on-alloc-fail
        """,
    ),
    _Subject(
        "sharded weights are gathered one layer ahead, into fresh buffers",
        """
        --fsdp-double-buffer --use-nccl-ub --suggested-communication-unit-size= --keep-fp8-transpose-cache
        --no-gradient-reduce-div-fusion --disable-symmetric-registration --fsdp-manual-registration
        """,
    ),
    _Subject(
        "initial weights depend only on the seed and their names",
        """
        --use-cpu-initialization --no-initialization --init-model-with-meta-device
        """,
    ),
    _Subject(
        "a checkpoint's format is detected, and every rank reads and writes its own part",
        """
        --auto-detect-ckpt-format --use-dist-ckpt --ckpt-fully-parallel-load --no-ckpt-fully-parallel-save
        --ckpt-assume-constant-structure
        """,
    ),
    _Subject(
        "memory is left to Python and PyTorch",
        """
        --manual-gc --manual-gc-interval= --empty-unused-memory-level= --no-manual-gc-eval --disable-manual-gc-eval
        --eval-empty-cuda-cache
        """,
    ),
    _Subject(
        "there are no timers but step_seconds and each link's waiting time, which are always logged",
        """
        --log-timers-to-tensorboard
        """,
    ),
    _Subject(
        "the batch size is not logged; consumed_samples always is",
        """
        --log-batch-size-to-tensorboard
        """,
    ),
    _Subject(
        "peak_memory_bytes is always logged",
        """
        --log-memory-to-tensorboard
        """,
    ),
    _Subject(
        "the perplexity is only printed; valid_loss, its logarithm, is always logged",
        """
        --log-validation-ppl-to-tensorboard
        """,
    ),
    _Subject(
        "TensorBoard is written from a queue of our own",
        """
        --tensorboard-queue-size=
        """,
    ),
    _Subject(
        "it is for TikTokenizer, and this run has another",
        """
        --tiktoken-pattern= --tiktoken-num-special-tokens=
        """,
    ),
    _Subject(
        "torchrun's environment gives the rank",
        """
        --local-rank= --local_rank=
        """,
    ),
    _Subject(
        "the vocabulary is padded by --make-vocab-size-divisible-by, and padding takes no part in the loss",
        """
        --padded-vocab-size= --no-pad-vocab-size --disable-pad-vocab-size
        """,
    ),
    _Subject(
        "a tokenizer is always read with the tokenizers library, and none of its own code is run",
        """
        --tokenizer-hf-no-use-fast --trust-remote-code --use-gigatoken
        """,
    ),
    _Subject(
        "no id of the data is taken for padding",
        """
        --allow-ambiguous-pad-tokens
        """,
    ),
    _Subject(
        "the trainer makes its own process groups, and NCCL is tuned through its environment",
        """
        --train-sync-interval= --nccl-communicator-config-path= --disable-gloo-process-groups
        --create-separate-param-all-gather-groups --use-sharp --sharp-enabled-group= --high-priority-stream-groups=
        --flight-recorder-dump-path= --flight-recorder-trace-buffer-size= --no-flight-recorder-dump-on-timeout
        --disable-flight-recorder-dump-on-timeout --flight-recorder-include-stack-trace
        --no-flight-recorder-include-only-active --disable-flight-recorder-include-only-active
        --no-flight-recorder-extra-dump-on-exec --disable-flight-recorder-extra-dump-on-exec
        """,
    ),
    _Subject(
        "random numbers depend only on the seed and the step",
        """
        --te-rng-tracker --no-save-rng
        """,
    ),
    _Subject(
        "the data is read by threads, and its indices are cached as they are needed",
        """
        --exit-signal-handler-for-dataloader --no-data-sharding --disable-data-sharding --no-pin-memory
        --disable-pin-memory --no-persistent-workers --disable-persistent-workers --per-dataset-sequences-path=
        --dataloader-fast-cache-load --dataloader-defer-npy-index-mmap --mid-level-dataset-surplus=
        """,
    ),
    _Subject(
        "every rank writes its own part of a checkpoint, with checksums that a load verifies",
        """
        --load-main-params-from-ckpt --async-strategy= --use-persistent-ckpt-worker --async-write-results-mp-mode=
        --async-ckpt-cpu-priority= --async-ckpt-io-priority= --async-ckpt-use-cpu-shm
        --ckpt-fully-parallel-load-exchange-algo= --ckpt-fully-parallel-load-per-rank-objects
        --ckpt-fully-parallel-save-process-group= --ckpt-fully-parallel-load-process-group=
        --ckpt-pg-tensors-cache-path= --ckpt-pg-tensors-cache-create --no-ckpt-load-validate-sharding-integrity
        --disable-ckpt-load-validate-sharding-integrity --dist-ckpt-optim-fully-reshardable
        --distrib-optim-fully-reshardable-mem-efficient --verify-integrity --stream-ckpt-dequant --dist-ckpt-workers=
        --ckpt-drop-redundant-extra-state --dist-ckpt-format= --ckpt-fully-parallel-save
        """,
    ),
    _Subject(
        "a step with a non-finite gradient is always skipped, and none is run twice",
        """
        --no-check-optimizer-step-success --disable-check-optimizer-step-success --rerun-mode=
        --no-check-for-nan-in-loss-and-grad
        """,
    ),
    _Subject(
        "the log's contents are fixed, and --metrics-file has every step's numbers",
        """
        --no-barrier-with-level-1-timing --log-max-attention-logit --config-logger-dir= --tensor-metrics=
        --log-progress --timing-log-option= --no-log-loss-scale-to-tensorboard --disable-log-loss-scale-to-tensorboard
        --log-memory-interval= --log-device-memory-used --log-world-size-to-tensorboard --logging-level= --log-energy
        """,
    ),
    _Subject(
        "no telemetry is sent",
        """
        --no-one-logger --one-logger-project= --one-logger-run-name= --one-logger-async --app-tag-run-name=
        --app-tag-run-version= --otel-enabled --otel-service-name= --otel-span-groups=
        """,
    ),
]

_OTHER_MODEL = " makes another model, which this trainer cannot train"
_DIFFERS = " is not supported, and a run without it may train differently"
# These are refused, except at their defaults.
_MISSING = [
    _Subject(
        f"this form of multi-token prediction{_OTHER_MODEL}",
        """
        --mtp-standalone --mtp-ce-loss-weight=1.0 --mtp-kl-loss-weight=0.0 --mtp-kd-logit-temperature=1.0
        --mtp-kd-loss-scale= --mtp-normalize-loss-by-main-tokens --mtp-use-repeated-layer --freeze-base-model-for-mtp
        --keep-mtp-in-bf16 --mtp-detach-heads --mtp-hsm --mtp-loss-early-backward --mtp-hybrid-override-pattern=
        --moe-shortcut-disable-mtp
        """,
    ),
    _Subject(
        f"this form of latent attention{_OTHER_MODEL}",
        """
        --output-projection-groups=8 --output-projection-lora-rank=1024 --cache-mla-latents --mla-down-proj-fusion
        """,
    ),
    _Subject(
        f"sparse attention, or this form of linear attention,{_OTHER_MODEL}",
        """
        --dsa-indexer-mode=standard --dsa-indexer-n-heads= --dsa-indexer-head-dim= --dsa-indexer-topk=
        --dsa-indexer-topk-freq=1 --dsa-indexer-skip-topk-offset=0 --dsa-fwd-use-dense-attn
        --dsa-reset-indexer-on-load --dsa-indexer-loss-coeff= --dsa-indexer-use-sparse-loss --dsa-kernel-backend=
        --dsa-indexer-rope-interleaved --no-dsa-indexer-rotate-activation --disable-dsa-indexer-rotate-activation
        --no-dsa-indexer-scoring-relu --disable-dsa-indexer-scoring-relu --no-dsa-indexer-qk-proj-use-quantization
        --disable-dsa-indexer-qk-proj-use-quantization --dsa-indexer-k-norm-epsilon= --dsa-indexer-k-norm-fp32
        --no-dsa-indexer-weights-proj-use-quantization --disable-dsa-indexer-weights-proj-use-quantization
        --dsa-indexer-weights-proj-output-dtype=bf16 --dsa-indexer-kpool=1 --dsa-indexer-kpool-use-quantization
        --no-dsa-indexer-kpool-always-select-tail --disable-dsa-indexer-kpool-always-select-tail --csa-window-size=128
        --csa-compress-rotary-base=40000.0 --csa-dense-mode --gdn-kernel-backend=fla --gdn-pre-gated-delta-rule-fusion
        --gdn-gated-output-norm-fusion --gdn-conv-pad-alignment= --linear-cp-mode=headwise --linear-cp-layout=zigzag
        --gdp-num-householder=3 --gdp-g-clamp-value= --gdp-cutedsl-kernel --gdp-num-chunk-states-to-recompute=2
        --csa-compress-ratios=
        """,
    ),
    _Subject(
        "it is for Megatron-LM's inference engine; export the model, and serve that",
        """
        --moe-pad-experts-for-cuda-graph-inference --inference-cuda-graph-scope= --flash-decode
        --nccl-all-reduce-for-prefill --inference-fuse-tp-communication --inference-disable-triton-nvls-kernels
        --inference-grouped-gemm-backend=vllm --moe-training-matches-inference
        --inference-moe-disable-fused-quant-kernels --inference-moe-router-backend=triton
        --inference-flashinfer-mxfp8-token-capacity= --inference-moe-nvfp4-recipe=
        --inference-moe-token-dispatcher-type=nvls --mlp-chunks-for-prefill=1 --inference-rng-tracker
        --inference-shortcut-moe-overlap --no-inference-shortcut-moe-overlap
        --inference-batch-times-seqlen-threshold=-1 --max-tokens-to-oom=12000 --output-bert-embeddings
        --bert-embedder-type=megatron --use-legacy-static-engine --inference-max-requests=8
        --inference-max-seq-length=2560 --inference-dynamic-batching --inference-dynamic-batching-buffer-size-gb=40.0
        --inference-dynamic-batching-paused-buffer-size-gb= --inference-dynamic-batching-mamba-memory-ratio=
        --inference-dynamic-batching-block-size=256 --inference-dynamic-batching-max-requests=
        --inference-dynamic-batching-max-tokens= --inference-dynamic-batching-num-cuda-graphs=16
        --inference-dynamic-batching-track-paused-request-events
        --inference-dynamic-batching-track-generated-token-events --decode-only-cuda-graphs
        --inference-cuda-graph-all-prefills --inference-cuda-graph-max-tokens=512
        --inference-dynamic-batching-unified-memory-level=0 --inference-kv-cache-management-mode=persist
        --rl-kv-cache-management-mode=persist --inference-static-kv-memory-pointers
        --no-inference-static-kv-memory-pointers --rl-persist-cuda-graphs --no-rl-persist-cuda-graphs
        --enable-chunked-prefill --num-speculative-tokens=0 --mamba-replay-ssm --mamba-replay-buffer-len=16
        --inference-dynamic-batching-prefix-caching --no-inference-dynamic-batching-prefix-caching
        --inference-dynamic-batching-prefix-caching-eviction-policy=lru
        --inference-dynamic-batching-prefix-caching-coordinator-policy=longest_prefix
        --inference-dynamic-batching-prefix-caching-routing-alpha=1.0
        --inference-dynamic-batching-prefix-cache-ttl-seconds=300.0
        --inference-dynamic-batching-media-cache-coordinator-policy=affinity
        --inference-dynamic-batching-media-cache-routing-weight=1.0
        --inference-dynamic-batching-vision-embedding-cache-max-bytes=0
        --inference-dynamic-batching-allow-stale-multimodal-embeddings
        --inference-dynamic-batching-prefix-caching-mamba-gb=
        --inference-dynamic-batching-cuda-graph-mixed-prefill-count=16
        --inference-dynamic-batching-cuda-graph-sizing-distribution=hybrid
        --inference-dynamic-batching-sampling-backend=torch --use-same-sampling-seed-across-dp-ranks
        --inference-dynamic-batching-async-sched-mode=async --inference-gc-mode=defer_full
        --inference-dynamic-batching-logprobs-mode=raw_logprobs --inference-logging-step-interval=0
        --inference-text-gen-server-logging --no-inference-text-gen-server-logging --inference-wandb-logging
        --no-inference-wandb-logging --inference-coordinator-port= --mamba-inference-conv-states-dtype=bf16
        --mamba-inference-ssm-states-dtype=bf16 --host= --coordinator-host=
        --inference-use-synchronous-zmq-collectives --no-inference-use-synchronous-zmq-collectives --inference-shards=
        --disagg-kv-transport-backend=nixl
        """,
    ),
    _Subject(
        f"Mamba, hybrid or unlike layers{_OTHER_MODEL}",
        """
        --cuda-graph-pair-hybrid-layers --is-hybrid-model --mamba-state-dim=128 --mamba-head-dim=64
        --mamba-num-groups=8 --mamba-num-heads= --disable-mamba-mem-eff-path --mamba-kernel-backend=triton
        --mamba-training-ssm-states-dtype= --heterogeneous-layers-config-path=
        --heterogeneous-layers-config-encoded-json= --spec= --hybrid-layer-pattern= --hybrid-override-pattern=
        """,
    ),
    _Subject(
        f"a residual stream of another form{_OTHER_MODEL}",
        """
        --moe-shortcut-connection --moe-shortcut-post-norm --moe-shortcut-parallel --enable-mhc-connections
        --mhc-num-residual-streams=4 --mhc-sinkhorn-iterations=20 --mhc-init-gating-factor=0.01
        --mhc-norm-eps-inside-sqrt --mhc-keep-mappings-in-fp32 --no-mhc-learned-output-contract
        --disable-mhc-learned-output-contract --use-fused-mhc --mhc-fused-backend=auto --mhc-recompute-layer-num=
        --mhc-recompute-attn-cuda-graph-split --residual-stream-recompute-num-layers= --wide-residual=
        --wide-residual-streamwise-sigmoid-init-scale=0.01 --wide-residual-learned-retention
        --wide-residual-retention-init=0.999 --wide-residual-retention-max-forget=0.1
        """,
    ),
    _Subject(
        f"the maximal update parametrization (muP){_OTHER_MODEL}",
        """
        --use-mup --mup-width-mult=1.0 --mup-base-hidden-size= --mup-embedding-mult=1.0 --mup-output-mult=1.0
        --mup-base-head-dim= --mup-attn-scale-power=1.0
        """,
    ),
    _Subject(
        f"this form of attention{_OTHER_MODEL}",
        """
        --attn-logit-softcapping= --qk-l2-norm
        """,
    ),
    _Subject(
        f"this form of the activation{_OTHER_MODEL}",
        """
        --activation-func-tanh-clamp-scale= --activation-func-tanh-clamp-scale-linear=
        """,
    ),
    _Subject(
        f"this form of positions{_OTHER_MODEL}",
        """
        --rotary-interleaved --mrope-section= --relative-attention-num-buckets=32
        --relative-attention-max-distance=128 --no-rope-freq=
        """,
    ),
    _Subject(
        f"this form of experts{_OTHER_MODEL}",
        """
        --moe-shared-expert-glu-interleave-size= --moe-num-hash-layers=0 --moe-single-grouped-weight
        --moe-single-grouped-bias --moe-latent-size= --moe-use-norm-before-up-proj --moe-mlp-glu-interleave-size=
        """,
    ),
    _Subject(
        "it is for vision and encoder-decoder models; this trainer has GPT and BERT",
        """
        --decoder-num-layers= --decoder-seq-length= --sample-rate=1.0 --num-classes=1000 --img-h=224 --img-w=224
        --num-channels=3 --patch-dim=16 --classes-fraction=1.0 --data-per-class-fraction=1.0 --head-lr-mult=1.0
        --vision-pretraining --vision-pretraining-type=classify --vision-backbone-type=vit --swin-backbone-type=tiny
        --mask-type=random --mask-factor=1.0 --iter-per-epoch=1250 --dino-local-img-size=96
        --dino-local-crops-number=10 --dino-head-hidden-size=2048 --dino-bottleneck-size=256
        --dino-freeze-last-layer=1 --dino-norm-last-layer --dino-warmup-teacher-temp=0.04 --dino-teacher-temp=0.07
        --dino-warmup-teacher-temp-epochs=30
        """,
    ),
    _Subject(
        "it is for reinforcement learning, which this trainer does not do",
        """
        --perform-rl-step --rl-rollout-only --rl-prompts-per-eval=32 --grpo-prompts-per-step=32 --grpo-group-size=2
        --rl-generation-lag= --rl-max-inflight-requests= --rl-submission-granularity=B --rl-consumption-granularity=B
        --rl-durable-rollout-bank --rl-rollout-bank-dir= --rl-rollout-bank-max-bytes=0 --grpo-iterations=2
        --grpo-clamp-eps-lower=0.01 --grpo-clamp-eps-upper=0.01 --grpo-kl-beta=0.001 --grpo-entropy-term-weight=0.0
        --grpo-filter-groups-with-same-reward --langrl-env-config= --rl-default-temperature=1.0 --rl-default-top-p=0.0
        --rl-default-top-k=-1 --rl-offload-optimizer-during-inference --rl-partial-rollouts --no-rl-partial-rollouts
        --rl-inference-logprobs-is-correction --no-rl-inference-logprobs-is-correction
        --rl-importance-sampling-truncation-coef= --rl-use-sequence-packing --no-rl-use-sequence-packing
        --rl-sequence-packing-max-sequences-per-bin=50 --rl-sequence-packing-algo=fifo --rl-training-cuda-graphs
        --no-rl-training-cuda-graphs --rl-inference-tensor-model-parallel-size=
        --rl-inference-pipeline-model-parallel-size= --rl-inference-expert-model-parallel-size=
        --rl-inference-expert-tensor-model-parallel-size= --rl-inference-model-unified-memory-level=0
        --rl-offload-inference-model-weights --no-rl-offload-inference-model-weights --refit-method=gloo
        --refit-execution-batch-bytes= --rl-verify-model-weights-swap --no-rl-verify-model-weights-swap
        --rl-skip-bos-token --no-rl-skip-bos-token --rl-profile --rl-profile-dir= --rl-inference-parsers=
        """,
    ),
    _Subject(
        "it is for distillation from stored logits, which this trainer does not do",
        """
        --logits-save-dir= --logits-save-top-k=128 --logits-save-top-p= --logits-save-top-p-min-k=1
        --logits-save-dtype=fp16 --logits-load-dir= --logits-load-kd-loss-alpha=1.0 --logits-load-decode-threads=4
        --logits-load-msc-prefetch-depth=2 --logits-load-ignore-errors --logits-load-ignore-hash
        """,
    ),
    _Subject(
        "it is for Lion, and the optimizer is AdamW or Muon",
        """
        --lion-beta1=0.95 --lion-beta2=0.98
        """,
    ),
    _Subject(
        f"this way to route tokens{_DIFFERS}",
        """
        --moe-enable-routing-replay --moe-router-quantile-balancing-ema=0.0 --moe-router-force-load-balancing
        --moe-router-force-biased= --moe-input-jitter-eps= --moe-virtual-expert-load-balance
        --moe-apply-probs-on-input --moe-expert-rank-capacity-factor=
        --moe-router-quantile-balancing-estimation-scope=micro_batch --moe-router-qb-num-bins=1000
        --moe-upcycling-granularity=1
        """,
    ),
    _Subject(
        f"clipping the attention's logits{_DIFFERS}",
        """
        --qk-clip --qk-clip-alpha=0.5 --qk-clip-threshold=100
        """,
    ),
    _Subject(
        f"this way to draw the first weights{_DIFFERS}",
        """
        --embedding-init-method-std= --data-parallel-random-init --init-method-xavier-uniform
        """,
    ),
    _Subject(
        f"this rule for decaying or freezing weights{_DIFFERS}",
        """
        --rmsnorm-weight-decay-mult= --embedding-min-norm= --apply-wd-to-qk-layernorm --skip-sync-grad-norm-across-mp
        --freeze-all-layers --start-weight-decay= --end-weight-decay=
        """,
    ),
    _Subject(
        f"this schedule{_DIFFERS}; see --train-epochs, --step-batch-size-schedule and --lr-decay-style",
        """
        --decrease-batch-size-if-needed --train-full-dataset --max-steps= --step-lr-rescale-schedule=
        --step-lr-rescale-warmup-samples=0 --phase-transition-iterations=
        """,
    ),
    _Subject(
        f"fill-in-the-middle{_DIFFERS}; rearrange the text before preprocess",
        """
        --fim-data --fim-rate=0.5 --fim-spm-rate=0.5 --fim-split-sample= --fim-fragment-rate= --fim-no-prefix=
        --fim-prefix-token=<fim_prefix> --fim-middle-token=<fim_middle> --fim-suffix-token=<fim_suffix>
        --fim-pad-token=<fim_pad> --fim-eod-token=<|endoftext|>
        """,
    ),
    _Subject(
        f"this way to pack samples{_DIFFERS}; see --reset-attention-mask and --sft",
        """
        --max-seq-length-per-sample= --cuda-graph-thd-max-packed-sequences= --max-seqlen-per-dp-cp-rank=
        --dynamic-context-parallel --min-dynamic-context-parallel-size=1 --sequence-packing-scheduler=
        --pad-packed-seq-alignment= --dataloader-inter-document-masking
        --sft-tokenizer-prompt-format=nemotron-h-aligned --sft-loss-log-mode=token-weighted
        --sft-mock-dataset-config-json= --use-varlen-dataset --varlen-sbhd-validation
        --varlen-mock-dataset-config-json=
        """,
    ),
    _Subject(
        f"this choice of precision{_DIFFERS}; see --fp8-opt-level and docs/precision.md",
        """
        --fp32-residual-connection --disable-bf16-reduced-precision-matmul --fp8-quantizer-factory=
        --disable-fp8-wgrad --fp8-output-proj --cross-entropy-mxfp8-grad --use-kitchen-attention
        --kitchen-attention-backend=sdpa --fp4-format= --fp4-recipe=nvfp4 --fp4-quantizer-factory=
        --moe-dispatch-fwd-dtype=bf16 --moe-combine-bwd-dtype=bf16 --batch-invariant-mode
        --batch-invariant-backend=te_native --batch-invariant-collective=ordered --batch-invariant-peer-tp-size=
        --moe-ep-invariant-combine --ddp-reduce-scatter-with-fp32-accumulation
        --gtp-remat-reduce-scatter-with-fp32-accumulation --ddp-param-name-patterns-for-fp32-local-accumulation=
        --fp4-param-gather --te-precision-config-file= --megatron-fsdp-main-params-dtype=fp32
        --megatron-fsdp-main-grads-dtype=auto --megatron-fsdp-grad-comm-dtype=auto
        """,
    ),
    _Subject(
        "it changes the tokenizer; put that into the tokenizer's own files, or see --append-special-tokens",
        """
        --tokenizer-metadata= --tokenizer-special-tokens= --tokenizer-sentencepiece-legacy
        --no-tokenizer-sentencepiece-ignore-extra-whitespaces
        --disable-tokenizer-sentencepiece-ignore-extra-whitespaces --null-tokenizer-pad-id=-1 --chat-template=
        """,
    ),
    _Subject(
        "it saves memory in a way that this trainer lacks; see --recompute-granularity and --use-megatron-fsdp",
        """
        --cpu-offloading-num-layers=0 --cpu-offloading-retain-pinned-cpu-buffers --recompute-modules=
        --mlp-chunks-for-training=1 --fine-grained-activation-offloading --offload-modules=
        --min-offloaded-tensor-size=1048576 --delay-offload-until-cuda-graph --delta-offload-bytes-across-pp-ranks=0
        --activation-offload-fraction=1.0 --moe-paged-stash --moe-paged-stash-page-size=64
        --moe-paged-stash-buffer-size-factor-cuda=1.1 --moe-paged-stash-buffer-size-factor-cpu=0.0
        --fine-grained-offloading-max-inflight-offloads= --fine-grained-offloading-buffer-size-gib=0.0
        --optimizer-cpu-offload --optimizer-offload-fraction=1.0 --use-torch-optimizer-for-cpu-offload
        --overlap-cpu-optimizer-d2h-h2d --no-pin-cpu-grads --no-pin-cpu-params
        """,
    ),
    _Subject(
        "it is a layout that this trainer lacks; megatron-fp8 plan lists those that it has",
        """
        --tensor-parallel-num-weight-shards= --gtp-remat-nccl-ub= --gtp-expert-remat-nccl-ub=
        --tensor-parallel-num-sequence-shards= --expert-tensor-parallel-num-weight-shards=
        --microbatch-group-size-per-virtual-pipeline-stage= --gtp-remat-opt-in-modules= --use-tp-pp-dp-mapping
        --expert-data-parallel-sharding-strategy=
        --expert-outer-dp-sharding-strategy= --enable-full-sharding-in-hsdp
        --expert-num-distributed-optimizer-instances= --torch-fsdp2-no-reshard-after-forward
        """,
    ),
    _Subject(
        "it chooses what a CUDA graph holds, which --cuda-graph-impl decides here",
        """
        --external-cuda-graph --optimizer-cuda-graph --cuda-graph-scope= --cuda-graph-modules=
        """,
    ),
    _Subject(
        "it is for Megatron-LM's own fault handling; see --skip-grad-norm-factor and docs/long-runs.md",
        """
        --check-weight-hash-across-dp-replicas-interval= --gpu-sniff-test-interval= --exit-signal=
        --exit-signal-handler-for-training --check-for-large-grads --log-straggler --straggler-ctrlr-port=65535
        --straggler-minmax-count=1 --disable-straggler-on-startup --inprocess-restart --inprocess-max-iterations=
        --inprocess-monitor-thread-interval=1.0 --inprocess-monitor-process-interval=1.0
        --inprocess-progress-watchdog-interval=1.0 --inprocess-heartbeat-interval=30 --inprocess-soft-timeout=60
        --inprocess-hard-timeout=90 --inprocess-heartbeat-timeout=60 --inprocess-barrier-timeout=120
        --inprocess-completion-timeout=120 --inprocess-last-call-wait=1 --inprocess-termination-grace-time=1
        --inprocess-granularity=node --inprocess-active-world-size=1 --inprocess-empty-cuda-cache --adlr-autoresume
        --adlr-autoresume-interval=1000 --enable-ft-package --calc-ft-timeouts --ft-num-warmup-iters=5
        --spiky-loss-factor=10.0 --error-injection-rate=0 --error-injection-type=transient_error
        --check-for-spiky-loss --result-rejected-tracker-filename= --fault-injector-ranks= --fault-injector-num-ranks=
        --fault-injector-fault-types= --fault-injector-fault-probabilities= --fault-injector-fault-delay=
        --fault-injector-delay-start-iteration= --fault-injector-mtti-seconds= --fault-injector-offset-seconds=
        --fault-injector-seed=
        """,
    ),
    _Subject(
        "it is for Megatron-LM's own diagnostics; see --profile and --fp8-stats-interval",
        """
        --test-mode --pytorch-profiler-collect-shapes --pytorch-profiler-collect-callstack
        --pytorch-profiler-collect-chakra --record-memory-history --memory-snapshot-path=snapshot.pickle
        --record-shapes --nvtx-ranges --dump-param-to-param-group-map= --save-params-interval=
        --save-activations-interval= --save-tokens-per-expert-interval= --save-wgrads-interval=
        --save-dgrads-interval= --fake-process-group --moe-routing-trace-path= --moe-routing-trace-max-training-iters=
        --moe-routing-trace-capture-logits --moe-routing-trace-capture-hidden-states --moe-routing-trace-dump-weights
        --run-workload-inspector-server
        """,
    ),
    _Subject(
        "it is a way to save or load that this trainer lacks; see docs/checkpoints.md",
        """
        --non-persistent-save-interval= --non-persistent-ckpt-type= --non-persistent-global-ckpt-dir=
        --non-persistent-local-ckpt-dir= --non-persistent-local-ckpt-algo=fully_parallel
        --use-mp-args-from-checkpoint-args --no-use-tokenizer-model-from-checkpoint-args
        --disable-use-tokenizer-model-from-checkpoint-args --ckpt-convert-format= --ckpt-convert-save=
        --ckpt-convert-update-legacy-dist-opt-format --no-strict-fsdp-dtensor-load --disable-strict-fsdp-dtensor-load
        --dist-ckpt-save-pre-mcore-014 --no-save-tokenizer-assets --disable-save-tokenizer-assets --replication
        --replication-jump= --replication-factor=2 --override-ckpt-iteration=
        """,
    ),
    _Subject(
        "validation uses the training's batch sizes, at every --eval-interval, and names its sets by their paths",
        """
        --start-eval-at-iter= --eval-global-batch-size= --eval-micro-batch-size= --validation-set-names=
        """,
    ),
    _Subject(
        "it is for object storage; give paths on a file system",
        """
        --object-storage-cache-path= --enable-msc --disable-msc
        """,
    ),
    _Subject(
        "it is a way to launch that this trainer lacks; use megatron.trainer.launch, with flags on the command line",
        """
        --external-gpu-device-mapping --lazy-mpu-init --yaml-cfg=
        """,
    ),
    _Subject(
        "there is one timeout, --distributed-timeout-minutes",
        """
        --distributed-timeout-seconds-after-init=
        """,
    ),
    _Subject(
        "the id of a run at Weights & Biases cannot be chosen; --wandb-exp-name names it",
        """
        --wandb-run-id=
        """,
    ),
]


def _entries(subjects: Sequence[_Subject]) -> dict[str, Entry]:
    entries = {}
    for reason, flags in subjects:
        for word in flags.split():
            name, equals, default = word.partition("=")
            if equals:
                entries[name] = Entry(reason, takes_value=True, default=default or "None")
            else:
                entries[name] = Entry(reason, takes_value=False, default="False")
    return entries


NOTED = _entries(_WITHOUT_EFFECT)
REFUSED = _entries(_MISSING)
