#include "tools/flags/foreign_flags.h"

#include <algorithm>

namespace stoker {
namespace {

using enum ForeignFlag::Arity;
using enum ForeignFlag::Fate;
using enum ForeignFlag::Memory;

constexpr std::string_view kNoSampler = "Stoker has no such sampler";
constexpr std::string_view kNoAdapters = "Stoker loads no adapters. Merge them into the weights first";
constexpr std::string_view kInlineImagesOnly = "it reads only images that come inside the request";
constexpr std::string_view kNoDraftModel = "it runs no draft model, and places a draft head itself";
constexpr std::string_view kChoosesDrafts = "it chooses its drafts by what they gain; see --speculate";
constexpr std::string_view kNoTls = "Stoker serves plain HTTP. Put a proxy in front of it for TLS";
constexpr std::string_view kModelDecides =
    "Stoker takes these settings from the model's files. Change them there";
constexpr std::string_view kPlansItself = "Stoker plans memory itself; see `stoker plan`";
constexpr std::string_view kSharesPool = "all requests share one KV pool";
constexpr std::string_view kAlwaysOn = "that is always on";
constexpr std::string_view kModelsAreNamed =
    "name the models, as in `stoker serve A B`, or list them in a config file";
constexpr std::string_view kTaskFromFiles =
    "the model's files decide whether it generates, embeds or reranks, and how";
constexpr std::string_view kSetInRequest = "set it in each request";
constexpr std::string_view kLogsToStderr = "Stoker logs to standard error; see --log-level";

constexpr ForeignFlag kLlamaServerFlags[] = {
    // The model.
    {"-m --model", kValue, kRenamed, "MODEL", kChanges, "MODEL"},
    {"-hf -hfr --hf-repo", kValue, kRenamed, "MODEL", kChanges, "HF_REPO"},
    {"-hff --hf-file", kValue, kRenamed, "MODEL", kChanges, "HF_FILE"},
    {"-mu --model-url -dr --docker-repo --ple --shard", kValue, kRefused,
     "name a file, a folder or a Hugging Face repo id", kChanges},
    {"-hft --hf-token", kValue, kRefused, "set the variable HF_TOKEN, which other users cannot see"},
    {"--offline", kSwitch, kRefused, "set HF_HUB_OFFLINE=1"},
    {"-a --alias", kValue, kRenamed, "--served-model-name"},
    {"--override-kv", kValue, kRefused,
     R"(give the keys as JSON, as in --hf-overrides '{"expert_used_count": 6}')", kChanges},
    {"--rope-scaling --rope-scale --rope-freq-base --rope-freq-scale --yarn-orig-ctx --yarn-ext-factor "
     "--yarn-attn-factor --yarn-beta-slow --yarn-beta-fast",
     kValue, kRefused, kModelDecides},
    {"--lora --lora-scaled --control-vector --control-vector-scaled", kValue, kRefused, kNoAdapters, kAdds},
    {"--lora-init-without-apply", kSwitch, kRefused, kNoAdapters},
    {"--models-dir --models-preset --models-max --models-memory-margin", kValue, kRefused, kModelsAreNamed,
     kChanges},
    {"--embedding --embeddings --rerank --reranking", kSwitch, kUnneeded, kTaskFromFiles},
    {"--pooling --embd-normalize", kValue, kRefused, kTaskFromFiles},

    // Images.
    {"-mm --mmproj", kValue, kRenamed, "--mmproj", kAdds, "MMPROJ"},
    {"--mmproj-offload", kSwitch, kRenamed, "--vision-device", kChanges, "MMPROJ_OFFLOAD",
     "--no-mmproj-offload"},
    {"-mmu --mmproj-url", kValue, kRefused, "download the file, and name it with --mmproj", kAdds},
    {"-mmdev --mmproj-device", kValue, kUnneeded,
     "the vision encoder takes the model's first card; see --vision-device", kAdds},
    {"--no-mmproj --no-mmproj-auto", kSwitch, kRenamed, "--limit-mm-per-prompt"},
    {"--mmproj-auto", kSwitch, kUnneeded, kAlwaysOn},
    {"--image-min-tokens", kValue, kRenamed, "--image-min-tokens"},
    {"--image-max-tokens", kValue, kRenamed, "--image-max-tokens"},
    {"--mtmd-batch-max-tokens", kValue, kUnneeded, kPlansItself},
    {"--media-path", kValue, kUnneeded, kInlineImagesOnly},

    // Speculation.
    {"-md --spec-draft-model --model-draft", kValue, kRenamed, "--speculate", kAdds, "SPEC_DRAFT_MODEL"},
    {"-hfd -hfrd --spec-draft-hf --hf-repo-draft", kValue, kUnneeded, kNoDraftModel, kAdds,
     "SPEC_DRAFT_HF_REPO"},
    {"-ctkd --spec-draft-type-k --cache-type-k-draft", kValue, kUnneeded, kNoDraftModel, kChanges,
     "SPEC_DRAFT_CACHE_TYPE_K"},
    {"-ctvd --spec-draft-type-v --cache-type-v-draft", kValue, kUnneeded, kNoDraftModel, kChanges,
     "SPEC_DRAFT_CACHE_TYPE_V"},
    {"-ngld --spec-draft-ngl --gpu-layers-draft --n-gpu-layers-draft", kValue, kUnneeded, kNoDraftModel,
     kChanges, "N_GPU_LAYERS_DRAFT"},
    {"--spec-draft-n-max", kValue, kRenamed, "--speculate", kChanges, "SPEC_DRAFT_N_MAX"},
    {"--spec-type", kValue, kRenamed, "--speculate", kAdds, "SPEC_TYPE"},
    {"-otd --spec-draft-override-tensor --override-tensor-draft -ncmoed --spec-draft-n-cpu-moe "
     "--spec-draft-ncmoe "
     "--n-cpu-moe-draft "
     "-devd --spec-draft-device --device-draft -cd --ctx-size-draft --spec-draft-n-ubatch",
     kValue, kUnneeded, kNoDraftModel, kChanges},
    {"-cmoed --spec-draft-cpu-moe --cpu-moe-draft", kSwitch, kUnneeded, kNoDraftModel, kChanges},
    {"--draft --draft-n --draft-max", kValue, kRenamed, "--speculate"},
    {"--spec-default", kSwitch, kRenamed, "--speculate"},
    {"--spec-synth-len", kValue, kRenamed, "--speculate"},
    {"--spec-synth-rates", kValue, kRenamed, "--speculate"},
    {"--draft-min --draft-n-min --draft-p-min --draft-p-split --spec-draft-n-min --spec-draft-p-min "
     "--spec-draft-p-split --spec-draft-sampling --spec-ngram-mod-n-min --spec-ngram-mod-n-max "
     "--spec-ngram-mod-n-match --spec-ngram-simple-size-n --spec-ngram-simple-size-m "
     "--spec-ngram-simple-min-hits --spec-ngram-map-k-size-n --spec-ngram-map-k-size-m "
     "--spec-ngram-map-k-min-hits --spec-ngram-map-k4v-size-n --spec-ngram-map-k4v-size-m "
     "--spec-ngram-map-k4v-min-hits --spec-ngram-size-n --spec-ngram-size-m --spec-ngram-min-hits",
     kValue, kUnneeded, kChoosesDrafts},
    {"--spec-draft-backend-sampling --no-spec-draft-backend-sampling", kSwitch, kUnneeded},
    {"-td --threads-draft --spec-draft-threads -tbd --threads-batch-draft --spec-draft-threads-batch -Cd "
     "--cpu-mask-draft --spec-draft-cpu-mask -Crd --cpu-range-draft --spec-draft-cpu-range -Cbd "
     "--cpu-mask-batch-draft --spec-draft-cpu-mask-batch --cpu-strict-draft --spec-draft-cpu-strict "
     "--cpu-strict-batch-draft --spec-draft-cpu-strict-batch --prio-draft --spec-draft-prio "
     "--prio-batch-draft --spec-draft-prio-batch --poll-draft --spec-draft-poll --poll-batch-draft "
     "--spec-draft-poll-batch",
     kValue, kUnneeded, "it drafts on the threads that run the model"},

    // Placement.
    {"-ngl --gpu-layers --n-gpu-layers", kValue, kRenamed, "--n-gpu-layers", kChanges, "N_GPU_LAYERS"},
    {"-dev --device", kValue, kRenamed, "--device", kChanges, "DEVICE"},
    {"-sm --split-mode", kValue, kRenamed, "--device", kChanges, "SPLIT_MODE"},
    {"-ts --tensor-split", kValue, kRenamed, "--device", kChanges, "TENSOR_SPLIT"},
    {"-mg --main-gpu", kValue, kRenamed, "--device", kChanges, "MAIN_GPU"},
    {"--rpc", kValue, kRefused, "Stoker runs on one machine", kChanges, "RPC"},
    {"-fit --fit", kWordIfAny, kUnneeded, kPlansItself, kChanges, "FIT"},
    {"-fitt --fit-margin --fit-target", kValue, kUnneeded, kPlansItself, kChanges, "FIT_TARGET"},
    {"-fitc --fit-ctx", kValue, kUnneeded, kPlansItself, kChanges, "FIT_CTX"},
    {"-ot --override-tensor", kValue, kUnneeded, kPlansItself, kChanges, "OVERRIDE_TENSOR"},
    {"-cmoe --cpu-moe", kSwitch, kRenamed, "--cpu-moe", kChanges, "CPU_MOE"},
    {"-ncmoe --n-cpu-moe", kValue, kRenamed, "--n-cpu-moe", kChanges, "N_CPU_MOE"},
    {"-ncffn --n-cpu-ffn", kValue, kUnneeded, kPlansItself, kChanges, "N_CPU_FFN"},
    {"--moe-cache-mib", kValue, kUnneeded, kPlansItself, kAdds, "MOE_CACHE_MIB"},
    {"--moe-cache-cpu-share", kValue, kUnneeded, kPlansItself},

    // Loading.
    {"--mlock", kSwitch, kRenamed, "--load-mode", kChanges, "MLOCK"},
    {"--mmap", kSwitch, kRenamed, "--load-mode", kChanges, "MMAP", "--no-mmap"},
    {"-dio --direct-io", kSwitch, kRenamed, "--load-mode", kChanges, "DIO", "-ndio --no-direct-io"},
    {"-lm --load-mode", kValue, kRenamed, "--load-mode", kChanges, "LOAD_MODE"},
    {"-lzm --lazy-mode", kValue, kUnneeded, "", kChanges, "LAZY_MODE"},
    {"--repack", kSwitch, kUnneeded, "", kChanges, "REPACK", "-nr --no-repack"},
    {"--no-host", kSwitch, kUnneeded, "", kChanges, "NO_HOST"},
    {"--check-tensors --warmup --no-warmup --op-offload --no-op-offload", kSwitch, kUnneeded},

    // Context and caches.
    {"-c --ctx-size", kValue, kRenamed, "--max-model-len", kChanges, "CTX_SIZE"},
    {"--kv-unified-per-slot", kValue, kRenamed, "--max-model-len", kChanges, "KV_UNIFIED_PER_SLOT"},
    {"-np --parallel", kValue, kRenamed, "--max-num-seqs", kChanges, "N_PARALLEL"},
    {"-b --batch-size", kValue, kUnneeded, "the size of a step is -ub, or --max-num-batched-tokens", kChanges,
     "BATCH"},
    {"-ub --ubatch-size", kValue, kRenamed, "--max-num-batched-tokens", kChanges, "UBATCH"},
    {"-ctk --cache-type-k", kValue, kRenamed, "--kv-cache-dtype", kChanges, "CACHE_TYPE_K"},
    {"-ctv --cache-type-v", kValue, kRenamed, "--kv-cache-dtype", kChanges, "CACHE_TYPE_V"},
    {"-cram --cache-ram", kValue, kRenamed, "--cache-ram", kChanges, "CACHE_RAM"},
    {"-ctxcp --swa-checkpoints --ctx-checkpoints", kValue, kUnneeded, "see --state-snapshots", kChanges,
     "CTX_CHECKPOINTS"},
    {"-kvu --kv-unified", kSwitch, kUnneeded, kSharesPool, kChanges, "KV_UNIFIED", "-no-kvu --no-kv-unified"},
    {"-kvo --kv-offload", kSwitch, kUnneeded, kPlansItself, kChanges, "KV_OFFLOAD", "-nkvo --no-kv-offload"},
    {"--swa-full", kSwitch, kUnneeded, "", kChanges, "SWA_FULL"},
    {"-fa --flash-attn", kWordIfAny, kUnneeded, kAlwaysOn, kChanges, "FLASH_ATTN"},
    {"-cb --cont-batching --cache-prompt --cache-idle-slots --jinja --metrics", kSwitch, kUnneeded,
     kAlwaysOn},
    {"-nocb --no-cont-batching --no-cache-idle-slots --no-context-shift", kSwitch, kUnneeded},
    {"--cache-reuse -sps --slot-prompt-similarity -cms --checkpoint-min-step -dt --defrag-thold --keep",
     kValue, kUnneeded},
    {"--no-cache-prompt", kSwitch, kRefused,
     "the prefix cache is always on. A request's `cache_salt` keeps it apart"},
    {"--context-shift", kSwitch, kRefused, "Stoker drops no tokens. A reply ends where the context is full"},
    {"--slot-save-path", kValue, kRefused, "to keep prefixes on disk, use --cache-dir"},

    // Threads.
    {"-t --threads", kValue, kRenamed, "--threads"},
    {"-tb --threads-batch --threads-http -C --cpu-mask -Cr --cpu-range -Cb --cpu-mask-batch -Crb "
     "--cpu-range-batch "
     "--cpu-strict --cpu-strict-batch --prio --prio-batch --poll --poll-batch --numa",
     kValue, kUnneeded, "Stoker uses the cores that the process may use; see --threads"},

    // Replies.
    {"--temp --temperature", kValue, kRenamed, "--temperature"},
    {"--top-k", kValue, kRenamed, "--top-k"},
    {"--top-p", kValue, kRenamed, "--top-p"},
    {"--min-p", kValue, kRenamed, "--min-p"},
    {"--repeat-penalty", kValue, kRenamed, "--repetition-penalty"},
    {"--presence-penalty", kValue, kRenamed, "--presence-penalty"},
    {"--frequency-penalty", kValue, kRenamed, "--frequency-penalty"},
    {"-n --predict --n-predict", kValue, kRenamed, "--max-tokens"},
    {"--samplers --sampler-seq --sampling-seq --top-nsigma --top-n-sigma --xtc-probability --xtc-threshold "
     "--typical "
     "--typical-p --repeat-last-n --dry-multiplier --dry-base --dry-allowed-length --dry-penalty-last-n "
     "--dry-sequence-breaker --adaptive-target --adaptive-decay --dynatemp-range --dynatemp-exp --mirostat "
     "--mirostat-lr --mirostat-ent",
     kValue, kRefused, kNoSampler},
    {"-s --seed -l --logit-bias --grammar --grammar-file -j --json-schema -jf --json-schema-file -r "
     "--reverse-prompt "
     "--reasoning-budget-message",
     kValue, kRefused, kSetInRequest},
    {"--ignore-eos -sp --special", kSwitch, kRefused, kSetInRequest},
    {"-bs --backend-sampling", kSwitch, kUnneeded, kAlwaysOn},
    {"--chat-template --chat-template-file", kValue, kRenamed, "--chat-template"},
    {"--chat-template-kwargs", kValue, kRenamed, "--default-chat-template-kwargs"},
    {"-rea --reasoning", kValue, kRenamed, "--default-chat-template-kwargs"},
    {"--reasoning-effort", kValue, kRenamed, "--default-chat-template-kwargs"},
    {"--reasoning-budget", kValue, kRenamed, "--default-chat-template-kwargs"},
    {"--reasoning-format", kValue, kRenamed, "--reasoning-parser"},
    {"--no-jinja --skip-chat-parsing --no-prefill-assistant --reasoning-preserve --no-reasoning-preserve "
     "--spm-infill",
     kSwitch, kRefused, "Stoker follows the model's chat template; see --chat-template"},

    // The server.
    {"--host", kValue, kRenamed, "--host"},
    {"--port", kValue, kRenamed, "--port"},
    {"--api-key", kValue, kRenamed, "--api-key"},
    {"--api-key-file", kValue, kRenamed, "--api-key"},
    {"--cors-origins", kValue, kRenamed, "--allowed-origins"},
    {"--ssl-key-file --ssl-cert-file", kValue, kRefused, kNoTls},
    {"--api-prefix --path --cors-methods --cors-headers", kValue, kRefused,
     "put a proxy in front of Stoker for that"},
    {"--tools --tools-runtime --mcp-servers-config --mcp-servers-json", kValue, kRefused,
     "Stoker runs no tools"},
    {"--ui --webui --slots --props", kSwitch, kUnneeded},
    {"--no-ui --no-webui", kSwitch, kUnneeded,
     "its page is a static file, and needs the key like any client"},
    {"--no-slots --reuse-port --perf --no-perf", kSwitch, kUnneeded},
    {"--sleep-idle-seconds", kValue, kRenamed, "--idle-unload"},
    {"-to --timeout --sse-ping-interval --tags --ui-config --webui-config --ui-config-file "
     "--webui-config-file",
     kValue, kUnneeded},
    {"-v --verbose --log-verbose --log-disable --log-prefix --no-log-prefix --log-timestamps "
     "--no-log-timestamps "
     "--log-jsonl",
     kSwitch, kUnneeded, kLogsToStderr},
    {"-lv --verbosity --log-verbosity --log-file --log-colors", kValue, kUnneeded, kLogsToStderr},
};

// Without those that Stoker has under the same name.
constexpr ForeignFlag kVllmFlags[] = {
    {"--model", kValue, kRenamed, "MODEL"},
    {"--tokenizer --tokenizer-revision --rope-theta", kValue, kRefused, kModelDecides},
    {"--download-dir", kValue, kRefused, "set the variable HF_HUB_CACHE"},
    {"--trust-remote-code --no-trust-remote-code", kSwitch, kUnneeded,
     "Stoker runs no code that comes with a model"},
    {"-q", kValue, kRenamed, "--quantization"},
    {"--dtype --load-format --config-format --tokenizer-mode --safetensors-load-strategy", kValue, kUnneeded,
     "the model's files tell their format"},
    {"--enable-lora", kSwitch, kRefused, kNoAdapters},
    {"--lora-modules --max-loras --max-lora-rank", kValue, kRefused, kNoAdapters},
    {"--runner", kValue, kUnneeded, kTaskFromFiles},
    {"--convert --task", kValue, kRefused, kTaskFromFiles},
    {"--limit-mm-per-prompt", kValue, kRenamed, "--limit-mm-per-prompt"},
    {"--language-model-only", kSwitch, kRenamed, "--limit-mm-per-prompt"},
    {"--mm-processor-cache-gb --mm-processor-cache-type --mm-encoder-tp-mode", kValue, kUnneeded,
     kPlansItself},
    {"--skip-mm-profiling", kSwitch, kUnneeded, kPlansItself},
    {"--mm-processor-kwargs --media-io-kwargs", kValue, kUnneeded,
     "it resizes images as the model's files say; see --image-max-tokens"},
    {"--allowed-local-media-path --allowed-media-domains", kValue, kUnneeded, kInlineImagesOnly},
    {"-sc --speculative-config", kValue, kRenamed, "--speculate"},
    {"--spec-method", kValue, kRenamed, "--speculate"},
    {"--spec-model", kValue, kRenamed, "--speculate"},
    {"--spec-tokens", kValue, kRenamed, "--speculate"},

    {"-tp --tensor-parallel-size", kValue, kRenamed, "--device"},
    {"-pp --pipeline-parallel-size", kValue, kRenamed, "--device"},
    {"-dp --data-parallel-size", kValue, kRefused, "start one Stoker for each copy, behind a router"},
    {"--gpu-memory-utilization", kValue, kUnneeded,
     "Stoker takes what is free, less a margin. To leave more, give --gpu-memory"},
    {"--cpu-offload-gb --swap-space --block-size --mamba-cache-mode --mamba-ssm-cache-dtype "
     "--mamba-cache-dtype --mamba-block-size --num-gpu-blocks-override --device-memory-utilization",
     kValue, kUnneeded, kPlansItself},
    {"--device-ids", kValue, kRefused, "name the cards with --device, as in cuda:0,cuda:1"},
    {"--kv-transfer-config", kValue, kRefused,
     "to keep prefixes in RAM or on disk, use --cache-ram and --cache-dir"},
    {"--kv-offloading-size", kValue, kRenamed, "--cache-ram"},
    {"--distributed-executor-backend --attention-backend --moe-backend --compilation-config -cc -O "
     "--optimization-level "
     "--performance-mode --max-cudagraph-capture-size --kv-offloading-backend --prefix-caching-hash-algo "
     "--long-prefill-token-threshold --api-server-count --cudagraph-capture-sizes --stream-interval "
     "--linear-backend --mamba-backend --gdn-prefill-backend --model-impl --model-loader-extra-config",
     kValue, kUnneeded},
    {"--enforce-eager --enable-flashinfer-autotune --no-enable-flashinfer-autotune "
     "--disable-custom-all-reduce -ep "
     "--enable-expert-parallel --async-scheduling --no-async-scheduling --no-enable-chunked-prefill -O0 -O1 "
     "-O2 -O3",
     kSwitch, kUnneeded},
    {"--enable-prefix-caching --enable-chunked-prefill --enable-auto-tool-choice "
     "--enable-prompt-tokens-details",
     kSwitch, kUnneeded, kAlwaysOn},
    {"--no-enable-prefix-caching", kSwitch, kRefused,
     "the prefix cache is always on. A request's `cache_salt` keeps it apart"},

    {"--override-generation-config", kValue, kRenamed, "--temperature"},
    {"--logits-processors --tool-parser-plugin --reasoning-parser-plugin --middleware", kValue, kRefused,
     "Stoker loads no plugins"},
    {"--ssl-keyfile --ssl-certfile --ssl-ca-certs", kValue, kRefused, kNoTls},
    {"--root-path --uds", kValue, kRefused, "put a proxy in front of Stoker for that"},
    {"--disable-log-stats --disable-log-requests --enable-log-requests --no-enable-log-requests "
     "--disable-uvicorn-access-log",
     kSwitch, kUnneeded, kLogsToStderr},
    {"--uvicorn-log-level --max-log-len", kValue, kUnneeded, kLogsToStderr},
};

std::vector<std::string_view> split_names(std::string_view names) {
  std::vector<std::string_view> words;
  while (!names.empty()) {
    words.push_back(names.substr(0, names.find(' ')));
    names.remove_prefix(std::min(words.back().size() + 1, names.size()));
  }
  return words;
}

bool lists_name(std::string_view names, std::string_view flag) {
  return std::ranges::count(split_names(names), flag) > 0;
}

}  // namespace

std::vector<std::string_view> ForeignFlag::all_names() const {
  std::vector<std::string_view> all = split_names(names);
  std::ranges::copy(split_names(negative_names), std::back_inserter(all));
  return all;
}

bool ForeignFlag::is_negated_by(std::string_view flag) const {
  return lists_name(negative_names, with_dashes(flag));
}

std::span<const ForeignFlag> llama_server_flags() { return kLlamaServerFlags; }
std::span<const ForeignFlag> vllm_flags() { return kVllmFlags; }

const ForeignFlag* find_flag(std::span<const ForeignFlag> table, std::string_view flag) {
  const std::string spelled = with_dashes(flag);
  const auto row = std::ranges::find_if(table, [&](const ForeignFlag& known) {
    return lists_name(known.names, spelled) || lists_name(known.negative_names, spelled);
  });
  return row == table.end() ? nullptr : &*row;
}

std::string with_dashes(std::string_view flag) {
  std::string spelled(flag);
  if (spelled.starts_with("--")) std::ranges::replace(spelled, '_', '-');
  return spelled;
}

std::string_view usual_llama_name(std::string_view flag) {
  const ForeignFlag* row = find_flag(kLlamaServerFlags, flag);
  return row != nullptr && !row->variable.empty() && !row->is_negated_by(flag) ? row->name() : flag;
}

}  // namespace stoker
