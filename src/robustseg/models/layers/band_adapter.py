"""The input layer of a network that reads more than three bands."""

from torch import Tensor, nn

from robustseg.formats.bands import RGB_CHANNEL_COUNT
from robustseg.models.layers.convolutions import create_conv_norm_act

_HIDDEN_CHANNELS = 32
# Adam moves a weight by about the learning rate in each step, too little for a classifier with so few inputs.
_LOGIT_GAIN = 8


class BandAdapter(nn.Module):
    """Maps `channel_count` channels to an image for a pretrained RGB backbone, and to logits for each pixel.

    Both outputs are residuals that start at zero, so training starts from the pretrained network on the first
    three channels. The logits, for `class_count` classes, carry spectral information that three channels
    cannot hold.
    """

    def __init__(self, channel_count: int, class_count: int) -> None:
        super().__init__()
        self.encoder = create_conv_norm_act(channel_count, _HIDDEN_CHANNELS, 3)
        self.rgb_projection = nn.Conv2d(_HIDDEN_CHANNELS, RGB_CHANNEL_COUNT, 1, bias=False)
        self.classifier = nn.Conv2d(_HIDDEN_CHANNELS, class_count, 1, bias=False)
        nn.init.zeros_(self.rgb_projection.weight)
        nn.init.zeros_(self.classifier.weight)

    def forward(self, x_nchw: Tensor) -> tuple[Tensor, Tensor]:
        """Return the three-channel image and the logits of the normalised `x_nchw`."""
        hidden = self.encoder(x_nchw)
        return x_nchw[:, :RGB_CHANNEL_COUNT] + self.rgb_projection(hidden), _LOGIT_GAIN * self.classifier(
            hidden
        )
