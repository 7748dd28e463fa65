"""A hand-written torch loop in fp16, with no Learner. The four marked lines are all that changed."""

import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

from learnkit.precision import MixedTraining  # 1

torch.manual_seed(0)
device = "cuda" if torch.cuda.is_available() else "cpu"
x = torch.randn(2048, 16, device=device)
y = (x[:, 0] * x[:, 1] > 0).long()
loader = DataLoader(TensorDataset(x, y), batch_size=64, shuffle=True)

model = nn.Sequential(nn.Linear(16, 64), nn.BatchNorm1d(64), nn.ReLU(), nn.Linear(64, 2)).to(device)
loss_func = nn.CrossEntropyLoss()
opt = torch.optim.AdamW(model.parameters(), lr=1e-2)
half = MixedTraining(model, opt)  # 2: the model computes in half, and its fp32 weights are trained
half.audit(x[:64], y[:64], loss_func)  # 3, optional: keeps in fp32 any layer that needs it

for _ in range(5):
    for xb, yb in loader:
        half.backward(loss_func(model(xb), yb))  # 4: was loss.backward()
        opt.step()
        opt.zero_grad()

accuracy = (model.eval()(x).argmax(1) == y).float().mean()
print(f"accuracy {accuracy:.3f} in fp16; {half.skipped} steps skipped")
