"""Train an autoencoder with Lightning, then resume from its checkpoint. The layers that its step calls are compiled."""

import tempfile

import lightning
import torch
from torch import nn
from torch.utils.data import DataLoader

from magi_compiler import explain, magi_compile


class Autoencoder(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.encoder = nn.Sequential(nn.Linear(64, 32), nn.ReLU(), nn.Linear(32, 4))
        self.decoder = nn.Sequential(nn.Linear(4, 32), nn.ReLU(), nn.Linear(32, 64))

    def training_step(self, batch, batch_index):
        loss = nn.functional.mse_loss(self.decoder(self.encoder(batch)), batch)
        self.log("loss", loss)
        return loss

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters(), lr=1e-2)


lightning.seed_everything(0)
loader = DataLoader(torch.randn(200, 4) @ torch.randn(4, 64), batch_size=32, shuffle=True)

with tempfile.TemporaryDirectory() as folder:
    checkpoint = None
    for epochs in (2, 4):
        model = magi_compile(Autoencoder())
        trainer = lightning.Trainer(max_epochs=epochs, default_root_dir=folder, logger=False)
        trainer.fit(model, loader, ckpt_path=checkpoint)
        checkpoint = trainer.checkpoint_callback.best_model_path
        print(f"loss after {epochs} epochs: {trainer.callback_metrics['loss']:.3f}")
        print(explain(model))
    result = torch.load(checkpoint)["state_dict"]
