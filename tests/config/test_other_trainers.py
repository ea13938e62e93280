"""The configs and launch scripts of other trainers, as they are found."""

import json

import pytest

from megatrain import InputError
from megatrain.commands.main import main
from megatrain.config.compat.deepspeed_json import read_deepspeed_json
from tests.helpers import SHARED, records, settings_of

SIZES = "--num-layers 2 --hidden-size 16 --num-attention-heads 2 --seq-length 8"
REFUSED = {
    "bsz4k_onebitadam": "optimizer.type",
    "bsz64k_lamb": "optimizer.type",
    "bsz64k_onebitlamb": "optimizer.type",
    "zero_stage_3_config": "stage3_param_persitance_threshold",
    "stage_infinity": "offload_",
    "ds_config_cl": "curriculum_learning.enabled",
    "125M.yml": "YAML",
}
REAL_CONFIGS = [
    pytest.param(path, id=path.name, marks=[pytest.mark.slow] if "compile" in path.name else [])
    for path in sorted(SHARED.glob("ds-configs/*"))
]


@pytest.mark.parametrize("path", REAL_CONFIGS)
def test_a_real_config_trains_or_is_refused_by_key(path, corpus, tmp_path, capsys):
    words = f"pretrain {SIZES} --tokenizer char --split 1 --train-iters 2 --log-interval 1 --data-path {corpus}".split()
    status = main([*words, "--deepspeed_config", str(path), "--save", str(tmp_path)])
    if key := next((key for name, key in REFUSED.items() if name in path.name), None):
        assert status == 2
        assert key in capsys.readouterr().err
    else:
        assert status == 0, capsys.readouterr().err
        assert [entry["iteration"] for entry in records(tmp_path, "train")] == [1, 2]


def test_comments_legacy_keys_and_idle_keys(tmp_path):
    (path := tmp_path / "ds.json").write_text(
        '{\n // ours\n "zero_optimization": {"stage": 2, "cpu_offload": true,},\n "steps_per_print": 5, /* or 50 */\n'
        ' "train_batch_size": "auto", "optimizer": {"type": "Adam", "params": {"lr": 3e-4}},\n}',
        encoding="utf-16",
    )
    read = read_deepspeed_json(str(path))
    assert {name: choice.value for name, choice in read.choices.items()} == {
        "zero_stage": 2,
        "lr": 3e-4,
        "optimizer": "adam",
    }
    assert read.offloads("optimizer")
    assert "no effect here: steps_per_print" in read.notices[0]


@pytest.mark.slow
def test_the_llama_script_of_megatron_deepspeed_trains_on_four_ranks(four, corpus, tmp_path):
    (tmp_path / "c.jsonl").write_text(corpus.read_text() * 50)
    corpus = tmp_path / "c.jsonl"
    assert main(f"train-tokenizer --input {corpus} --output {tmp_path}/t.model --vocab-size 280".split()) == 0
    assert main(f"preprocess --input {corpus} --output-prefix {tmp_path}/d --tokenizer {tmp_path}/t.model".split()) == 0
    config = {"train_batch_size": 8, "train_micro_batch_size_per_gpu": 2, "steps_per_print": 1}
    config |= {"zero_optimization": {"stage": 0}, "bf16": {"enabled": True}}
    (tmp_path / "deepspeed.json").write_text(json.dumps(config))
    words = f"""pretrain --tensor-model-parallel-size 2 --pipeline-model-parallel-size 2 {SIZES} --ffn-hidden-size 24
        --micro-batch-size 2 --global-batch-size 8 --max-position-embeddings 8 --train-iters 3 --save {tmp_path}
        --load {tmp_path} --data-path 1 {tmp_path}/d_text_document --data-impl mmap
        --tokenizer-type GPTSentencePieceTokenizer --tokenizer-model {tmp_path}/t.model --split 949,50,1
        --distributed-backend gloo --lr 3e-4 --lr-decay-style cosine --min-lr 3e-5 --weight-decay 0.1 --clip-grad 1
        --lr-warmup-iters 1 --optimizer adam --adam-beta1 0.9 --adam-beta2 0.95 --log-interval 1 --save-interval 10000
        --eval-interval 1000 --eval-iters 1 --bf16 --no-query-key-layer-scaling --attention-dropout 0 --hidden-dropout 0
        --use-rotary-position-embeddings --untie-embeddings-and-output-weights --swiglu --normalization rmsnorm
        --disable-bias-linear --num-key-value-heads 2 --deepspeed --deepspeed_config={tmp_path}/deepspeed.json
        --zero-stage=0 --deepspeed-activation-checkpointing --recompute-granularity full --recompute-method uniform"""
    assert four(main, words.split()) == 0
    assert [entry["consumed_samples"] for entry in records(tmp_path, "train")] == [8, 16, 24]


def test_a_glm_command_pretrains_and_finetunes(corpus, files, tmp_path):
    words = f"""pretrain --block-lm --task-mask --bert-prob 0.5 --gap-sentence-prob 0.3 --avg-block-length 3
        --gpt-min-ratio 0.25 --experiment-name blocklm --model-parallel-size 1 --num-layers 1 --hidden-size 16
        --num-attention-heads 2 --seq-length 32 --max-position-embeddings 32 --save {tmp_path} --train-iters 4
        --resume-dataloader --train-data {corpus} --tokenizer-type CharacterLevelTokenizer --split 8,1,1
        --distributed-backend gloo --lr-decay-style cosine --lr-decay-ratio 0.1 --lr-decay-iters 4 --warmup 0.5
        --checkpoint-activations --deepspeed-activation-checkpointing --batch-size 2 --gradient-accumulation-steps 2
        --lr 0.01 --log-interval 1 --eval-iters 1 --deepspeed --local_rank=0"""
    assert main(words.split()) == 0
    rates = [entry["lr"] for entry in records(tmp_path / "blocklm", "train")]
    assert (max(rates), rates[-1]) == pytest.approx((0.01, 0.001))
    words = f"""finetune --finetune --block-lm --cloze-eval --experiment-name pets --task classify --pattern
        {{text}}[MASK] --label-words cats=cat dogs=dog --data-dir {files["train_data"].parent} --save {tmp_path}
        --load-pretrained {tmp_path}/blocklm --seq-length 32 --checkpoint-activations --eval-batch-size 16
        --save-epoch 100000 --num-workers 0 --no-load-optim --no-load-lr-scheduler --epochs 1 --batch-size 16 --lr 1e-3
        --lr-decay-style linear --warmup 0.1 --weight-decay 0.1 --log-interval 50 --eval-interval 1000 --eval-iters 100
        --validation-metric accuracy --overwrite --summary-dir {tmp_path}/summaries"""
    assert main(words.split()) == 0
    assert main(words.split()) == 2  # --overwrite deletes nothing
    assert "accuracy" in json.loads((tmp_path / "pets/test_results.json").read_text())


def test_lengths_in_samples_and_tokens_become_iterations():
    run = {"data_path": "d", "global_batch_size": 8, "seq_length": 10, "tokenizer": "char"}
    settings = settings_of(**run, train_samples=807, train_tokens=10**9, lr_decay_tokens=4001, lr_warmup_samples=80)
    assert settings.training.train_iters == 100
    assert (settings.schedule.lr_decay_iters, settings.schedule.lr_warmup_iters) == (51, 10)
    with pytest.raises(InputError, match="set the same thing"):
        settings_of(**run, train_iters=5, lr_decay_iters=5, lr_decay_samples=40)


def test_flags_that_pick_kernels_get_one_notice_and_those_that_are_lacked_are_refused(corpus, capsys):
    words = f"pretrain {SIZES} --tokenizer char --split 1 --train-iters 1 --data-path {corpus}".split()
    assert main([*words, "--use-flash-attn-v2", "--no-bias-gelu-fusion", "--timing-log-level", "2"]) == 0
    (notice,) = (line for line in "".join(capsys.readouterr()).splitlines() if "flash" in line)
    assert "--no-bias-gelu-fusion" in notice
    for flag in [
        "--sandwich-ln",
        "--experimental-attention-variant=dsa",
        "--start-weight-decay=0.1",
        "--data-impl=lazy",
    ]:
        assert main([*words, flag]) == 2
        assert flag.partition("=")[0] in capsys.readouterr().err
