"""ISW in a U-Net of segmentation_models.pytorch, with a loop of its own. The four marked lines add it."""

import segmentation_models_pytorch as smp
import torch
from torch.nn import functional as F

import robustseg
from robustseg.data.synthetic import CLASSES, draw_scene


def generate_scenes(condition, indices):
    samples = [draw_scene(condition, index, (64, 96)) for index in indices]
    images, labels = (
        torch.stack([torch.tensor(part) for part in parts]) for parts in zip(*samples, strict=True)
    )
    return images.permute(0, 3, 1, 2) / 255, labels.long()


def main(epochs=10, count=64):
    torch.manual_seed(0)
    loader = torch.utils.data.DataLoader(
        torch.utils.data.TensorDataset(*generate_scenes("day", range(count))), 8, shuffle=True
    )
    network = smp.Unet("resnet18", encoder_weights=None, classes=len(CLASSES))
    isw = robustseg.SelectiveWhitening(network, ["encoder.bn1", "encoder.layer1", "encoder.layer2"])  # ISW
    optimizer = torch.optim.AdamW(network.parameters(), 2e-3)
    for epoch in range(epochs):
        if epoch == 1:  # ISW
            isw.estimate(loader)  # ISW
        for images, labels in loader:
            loss = F.cross_entropy(network(images), labels)
            loss = loss + isw.loss()  # ISW
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
    images, labels = generate_scenes("night", range(count, count + 16))
    with torch.no_grad():
        print(f"Pixel accuracy at night: {(network.eval()(images).argmax(1) == labels).float().mean():.0%}")
    return isw


if __name__ == "__main__":
    main()
