"""Checks tidegate.torch against the resident model on a device: offload_check.py cuda:0|cpu

It needs the tidegate package on the module path. Further arguments go to unittest. The exit status
is 77 if nothing failed but this machine's Python cannot run all of it.
"""

import argparse
import copy
import importlib.util
import os
import sys
import tempfile
import unittest

MIB = 1 << 20
CANNOT_RUN = 77
parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("device")
OPTIONS, sys.argv[1:] = parser.parse_known_args()
DEVICE = OPTIONS.device
ON_GPU = DEVICE != "cpu"
WHERE = DEVICE if ON_GPU else "the CPU, not a GPU"

# cuBLAS repeats its bits only with this, and reads it when it starts.
os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")
# With more in sight, Trainer would wrap the model in DataParallel.
first_gpu = os.environ.get("CUDA_VISIBLE_DEVICES", "0").split(",")[0]
os.environ["CUDA_VISIBLE_DEVICES"] = first_gpu if ON_GPU else ""
os.environ["HF_HUB_OFFLINE"] = "1"


def give_up(why):
    print(f"offload_check: {why}", file=sys.stderr)
    sys.exit(CANNOT_RUN)


try:
    import torch
    import transformers
except ImportError as error:
    give_up(f"{sys.executable} cannot import {error.name}. Set PYTHON to one that can.")
if ON_GPU and not torch.cuda.is_available():
    give_up(f"PyTorch {torch.__version__} finds no GPU. Set PYTHON to one that is built for CUDA.")

import tidegate.torch  # noqa: E402

needs_accelerate = unittest.skipUnless(importlib.util.find_spec("accelerate"), "needs accelerate")

VOCABULARY = 256
# Each model has 16 to 25 MiB.
BUDGET = 8 * MIB
TEXT = {"vocab_size": VOCABULARY, "attn_implementation": "eager"}
LAYERS = {"hidden_size": 256, "intermediate_size": 512, "num_attention_heads": 4}


def gpt2(width=256, layers=8):
    config = transformers.GPT2Config(
        n_embd=width, n_layer=layers, n_head=4, bos_token_id=0, eos_token_id=0, **TEXT
    )
    return transformers.GPT2LMHeadModel(config)


def llama():
    config = transformers.LlamaConfig(num_hidden_layers=8, **LAYERS, **TEXT)
    return transformers.LlamaForCausalLM(config)


def bert():
    config = transformers.BertConfig(num_hidden_layers=8, **LAYERS, **TEXT)
    return transformers.BertForMaskedLM(config)


def t5():
    config = transformers.T5Config(
        d_model=256, d_ff=512, num_heads=4, num_layers=4, decoder_start_token_id=0, **TEXT
    )
    return transformers.T5ForConditionalGeneration(config)


def resnet():
    config = transformers.ResNetConfig(hidden_sizes=[128, 128], depths=[8, 8], layer_type="basic")
    return transformers.ResNetForImageClassification(config)


MODELS = (gpt2, llama, bert, t5, resnet)


def batch_for(model, seed=0, device=DEVICE, shape=(2, 16)):
    random = torch.Generator().manual_seed(seed)
    if model.main_input_name == "pixel_values":
        inputs, labels = torch.randn(2, 3, 32, 32, generator=random), torch.tensor([0, 1])
    else:
        inputs = labels = torch.randint(1, VOCABULARY, shape, generator=random)
    return {model.main_input_name: inputs.to(device), "labels": labels.to(device)}


@torch.no_grad()
def logits(model, **batch_options):
    return model.eval()(**batch_for(model, **batch_options)).logits


def state(model):
    return {name: tensor.to("cpu", copy=True) for name, tensor in model.state_dict().items()}


def sgd(parameters):
    return torch.optim.SGD(parameters, lr=1e-3, momentum=0.9)


def train(model, optimizer=None, autocast=False):
    """Returns the losses of three steps, and the weights and buffers after them."""
    optimizer = optimizer or sgd(model.parameters())
    torch.manual_seed(0)
    losses = []
    for step in range(3):
        with torch.autocast(
            torch.device(DEVICE).type, torch.bfloat16, enabled=autocast, cache_enabled=False
        ):
            loss = model.train()(**batch_for(model, step)).loss
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        losses.append(loss.item())
    return losses, state(model)


def assert_same(actual, expected, exact=True):
    rtol, atol = (0, 0) if exact else (1e-3, 1e-4)
    torch.testing.assert_close(actual, expected, rtol=rtol, atol=atol)


class OffloadTest(unittest.TestCase):
    def pair(self, build, frozen_matrices=False, **options):
        """A resident model, an offloaded copy of it, and the handle."""
        torch.manual_seed(0)
        resident = build()
        for parameter in resident.parameters():
            parameter.requires_grad_(not frozen_matrices or parameter.dim() == 1)
        offloaded = copy.deepcopy(resident)
        handle = tidegate.torch.offload(offloaded, BUDGET, device=DEVICE, **options)
        return resident.to(DEVICE), offloaded, handle

    def assert_streamed(self, handle):
        self.assertLessEqual(handle.stats()["peak_device_bytes"], BUDGET)
        self.assertGreater(handle.stats()["loaded_bytes"], 2 * BUDGET)

    def test_forward_is_equal_while_the_order_is_learned_and_after(self):
        for build in MODELS:
            with self.subTest(build.__name__):
                resident, offloaded, handle = self.pair(build)
                for seed in range(3):
                    # The inputs are moved for it.
                    actual = logits(offloaded, seed=seed, device="cpu")
                    assert_same(actual, logits(resident, seed=seed))
                self.assert_streamed(handle)

    def test_training_with_trainables_on_the_device_is_equal(self):
        for build in MODELS:
            with self.subTest(build.__name__):
                resident, offloaded, handle = self.pair(build, True, trainable="device")
                assert_same(train(offloaded), train(resident))
                places = {str(p.device) for p in offloaded.parameters() if p.requires_grad}
                self.assertEqual(places, {DEVICE})
                self.assert_streamed(handle)

    def test_training_with_trainables_at_home_is_equal(self):
        for build in MODELS:
            with self.subTest(build.__name__):
                resident, offloaded, handle = self.pair(build, trainable="home")
                assert_same(train(offloaded), train(resident))
                self.assertEqual({str(p.device) for p in offloaded.parameters()}, {DEVICE})
                self.assert_streamed(handle)

    def test_changed_buffers_go_home(self):
        resident, offloaded, _ = self.pair(resnet, True)
        before = state(offloaded)
        for model in resident, offloaded:
            with torch.no_grad():
                for seed in range(3):
                    model.train()(**batch_for(model, seed))
        after = state(offloaded)
        assert_same(after, state(resident))
        for name, _ in resident.named_buffers():
            self.assertFalse(torch.equal(after[name], before[name]), name)
        assert_same(logits(offloaded), logits(resident))

    def test_autocast_is_equal(self):
        resident, offloaded, handle = self.pair(llama, True)
        assert_same(train(offloaded, autocast=True), train(resident, autocast=True))
        self.assert_streamed(handle)

    def test_gradient_checkpointing_is_equal(self):
        resident, offloaded, handle = self.pair(gpt2, True)
        for model in resident, offloaded:
            model.gradient_checkpointing_enable({"use_reentrant": False})
        assert_same(train(offloaded), train(resident))
        self.assert_streamed(handle)

    def test_training_goes_on_after_parking(self):
        resident, offloaded, handle = self.pair(gpt2, True)
        for _ in range(2):
            assert_same(train(offloaded), train(resident))
            handle.park()

    def test_remove_leaves_a_plain_model_with_the_current_weights(self):
        resident, offloaded, handle = self.pair(gpt2, True)
        train(offloaded)
        _, expected = train(resident)
        handle.remove()
        # Devices are compared too: it was found on the CPU.
        assert_same(dict(offloaded.state_dict()), expected)
        assert_same(logits(offloaded.to(DEVICE)), logits(resident))

    def test_generate_is_equal(self):
        for build in gpt2, llama, t5:
            with self.subTest(build.__name__):
                resident, offloaded, handle = self.pair(build)
                prompt = batch_for(resident)["input_ids"]
                actual, expected = (
                    model.eval().generate(
                        prompt,
                        attention_mask=torch.ones_like(prompt),
                        min_new_tokens=6,
                        max_new_tokens=6,
                        pad_token_id=0,
                        output_logits=True,
                        return_dict_in_generate=True,
                    )
                    for model in (offloaded, resident)
                )
                assert_same(actual.sequences, expected.sequences)
                assert_same(actual.logits, expected.logits)
                self.assert_streamed(handle)

    @needs_accelerate
    def test_trainer_is_equal(self):
        def fit(model):
            rows = batch_for(model, device="cpu", shape=(6, 16))["input_ids"]
            data = [{"input_ids": row, "labels": row} for row in rows]
            with tempfile.TemporaryDirectory() as directory:
                arguments = transformers.TrainingArguments(
                    directory,
                    max_steps=3,
                    per_device_train_batch_size=2,
                    optim="sgd",
                    learning_rate=0.1,
                    use_cpu=not ON_GPU,
                    save_strategy="no",
                    report_to="none",
                    disable_tqdm=True,
                )
                trainer = transformers.Trainer(model, arguments, train_dataset=data)
                trainer.remove_callback(transformers.PrinterCallback)
                return trainer.train().training_loss, state(model)

        for trainable in "device", "home":
            with self.subTest(trainable):
                on_device = trainable == "device"
                resident, offloaded, handle = self.pair(gpt2, on_device, trainable=trainable)
                assert_same(fit(offloaded), fit(resident))
                self.assert_streamed(handle)

    def test_adamw_follows_pytorchs(self):
        # A small epsilon would turn the rounding of a gradient near zero into a whole step.
        settings = {"lr": 1e-3, "betas": (0.9, 0.95), "eps": 1e-4, "weight_decay": 0.1}

        def fit(model, optimizer):
            trainables = [p for p in model.parameters() if p.requires_grad]
            return train(model, optimizer(trainables, **settings))

        for trainable in "device", "home":
            with self.subTest(trainable):
                resident, offloaded, _ = self.pair(gpt2, trainable == "device", trainable=trainable)
                actual = fit(offloaded, tidegate.torch.AdamW)
                assert_same(actual, fit(resident, torch.optim.AdamW), exact=False)

    @unittest.skipUnless(ON_GPU, "needs a GPU")
    def test_adamw_on_a_side_stream_gives_the_bits_of_the_host(self):
        def steps(device, dtype):
            torch.manual_seed(0)
            weight = torch.randn(300, 333, dtype=dtype).to(device).requires_grad_()
            optimizer = tidegate.torch.AdamW([weight], lr=0.1, max_grad_norm=1)
            for _ in range(3):
                weight.grad = torch.randn(300, 333, dtype=dtype).to(device)
                optimizer.step()
            return weight.detach().cpu(), optimizer.grad_norm

        for dtype in torch.float32, torch.bfloat16:
            with torch.cuda.stream(torch.cuda.Stream()):
                actual = steps(DEVICE, dtype)
            assert_same(actual, steps("cpu", dtype))


transformers.logging.set_verbosity_error()
# Some operators of these models have no deterministic version in some releases.
torch.use_deterministic_algorithms(True, warn_only=True)
print(f"PyTorch {torch.__version__}, transformers {transformers.__version__}, on {WHERE}")
sys.stdout.flush()
outcome = unittest.main(verbosity=2, exit=False).result
if not outcome.wasSuccessful():
    sys.exit(1)
if outcome.skipped:
    give_up(f"the rest passed, but not all ran: {', '.join({why for _, why in outcome.skipped})}.")
