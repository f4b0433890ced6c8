"""ISW in a timm classifier, under autocast. Is most of a street's traffic on the left or on the right?"""

import timm
import torch
from timm.data import IMAGENET_DEFAULT_MEAN as MEAN
from timm.data import IMAGENET_DEFAULT_STD as STD
from torch.nn import functional as F
from torchvision.transforms.functional import normalize, to_tensor

import robustseg
from robustseg.data.synthetic import CLASSES, draw_scene


def generate_scenes(condition, indices):
    for index in indices:
        rgb, mask = draw_scene(condition, index, (64, 96))
        cars = mask == list(CLASSES).index("car")
        yield normalize(to_tensor(rgb), MEAN, STD), int(cars[:, 48:].sum() > cars[:, :48].sum())


def main(epochs=10, count=256):
    torch.manual_seed(0)
    loader = torch.utils.data.DataLoader(list(generate_scenes("day", range(count))), 16, shuffle=True)
    network = timm.create_model("resnet18", num_classes=2)
    isw = robustseg.SelectiveWhitening(network, ["bn1", "layer1", "layer2"])
    optimizer = torch.optim.AdamW(network.parameters(), 1e-3)
    for epoch in range(epochs):
        if epoch == 1:
            isw.estimate(loader, MEAN, STD)
        for images, labels in loader:
            with torch.autocast("cpu", torch.bfloat16):
                loss = F.cross_entropy(network(images), labels) + isw.loss()
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
    images, labels = torch.utils.data.default_collate(list(generate_scenes("fog", range(count, count + 64))))
    with torch.no_grad():
        print(f"Accuracy in fog: {(network.eval()(images).argmax(1) == labels).float().mean():.0%}")
    return isw


if __name__ == "__main__":
    main()
