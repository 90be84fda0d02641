"""ResNet-18 as a plain PyTorch module, with the tensor names of timm and torchvision."""

from torch import nn


class ResidualBlock(nn.Module):
    def __init__(self, input_width, width):
        super().__init__()
        stride = width // input_width
        self.conv1, self.bn1 = nn.Conv2d(input_width, width, 3, stride, 1, bias=False), nn.BatchNorm2d(width)
        self.conv2, self.bn2 = nn.Conv2d(width, width, 3, 1, 1, bias=False), nn.BatchNorm2d(width)
        self.downsample = nn.Identity()
        if stride > 1:
            self.downsample = nn.Sequential(nn.Conv2d(input_width, width, 1, stride, bias=False), nn.BatchNorm2d(width))

    def forward(self, x):
        return (self.bn2(self.conv2(self.bn1(self.conv1(x)).relu())) + self.downsample(x)).relu()


class ResNet18(nn.Module):
    """`width` is the channel count of the first block. A small stem, usual for CIFAR, does not downsample."""

    def __init__(self, class_count, width=64, channel_count=3, has_small_stem=False):
        super().__init__()
        kernel_size, stride = (3, 1) if has_small_stem else (7, 2)
        self.conv1 = nn.Conv2d(channel_count, width, kernel_size, stride, kernel_size // 2, bias=False)
        self.bn1 = nn.BatchNorm2d(width)
        self.maxpool = nn.Identity() if has_small_stem else nn.MaxPool2d(3, 2, 1)
        self.layer1, self.layer2, self.layer3, self.layer4 = (
            nn.Sequential(ResidualBlock(max(width, size // 2), size), ResidualBlock(size, size))
            for size in (width, 2 * width, 4 * width, 8 * width)
        )
        self.fc = nn.Linear(8 * width, class_count)

    def forward(self, x):
        x = self.maxpool(self.bn1(self.conv1(x)).relu())
        return self.fc(self.layer4(self.layer3(self.layer2(self.layer1(x)))).mean((2, 3)))
