"""A custom objective on plain text, whose target is the current input token."""

from jaxllm.tasks.pretrain import Pretrain


class Echo(Pretrain):
    evaluation = Pretrain.evaluation._replace(has_bits_per_byte=False)

    def compute_loss(self, model, batch, key):
        loss = super().compute_loss(model, batch | {"targets": batch["tokens"]}, key)
        return loss._replace(metrics={"echoed": loss.weight})
