"""The RobustBench and DiffPure classifiers that robeval knows: what their files do not say."""

from dataclasses import dataclass

from robeval.models.architectures.wide_resnet import DEEPMIND, TRADES, Layout


@dataclass(frozen=True)
class CifarEntry:
    depth: int
    width: int
    drive_id: str | None
    layout: Layout = DEEPMIND
    mean: tuple[float, ...] = (0.4914, 0.4822, 0.4465)
    std: tuple[float, ...] = (0.2471, 0.2435, 0.2616)
    size: int = 32
    dataset: str = "cifar10"


@dataclass(frozen=True)
class ImageNetEntry:
    architecture: str
    drive_id: str | None
    mean: tuple[float, ...] = (0.485, 0.456, 0.406)
    std: tuple[float, ...] = (0.229, 0.224, 0.225)
    size: int = 224
    dataset: str = "imagenet"


Entry = CifarEntry | ImageNetEntry

# Depth, width and Google Drive id. A name without `L2/` is an entry of the Linf leaderboard.
_ADVERSARIALLY_TRAINED = {
    "Gowal2020Uncovering_28_10_extra": (28, 10, "1MBAWGxiZxKt-GfqEqtLcXcd3tAxPhvV2"),
    "Gowal2020Uncovering_34_20": (34, 20, "1YWvZO1u9_yNLFNC3JYd_TVkvrRSMER1O"),
    "Gowal2020Uncovering_70_16": (70, 16, "1DVwKclibqzniE2Ss5_g6BY77ChG8QKzl"),
    "Gowal2020Uncovering_70_16_extra": (70, 16, "1GxryYj_Or-VCDca0wgiFLz4ssXSZXQoJ"),
    "Gowal2021Improving_28_10_ddpm_100m": (28, 10, "12L8YE6VBgUDKyW6GMSNefSYj2gg4LEKx"),
    "Gowal2021Improving_70_16_ddpm_100m": (70, 16, "10qBoDG_NomJBrRFeTsSwEcJF1GA-sjC4"),
    "Pang2022Robustness_WRN28_10": (28, 10, "16ChNkterCp17BXv-xxqpfedb4u2_CjjS"),
    "Pang2022Robustness_WRN70_16": (70, 16, "1uQZYUuUiL9BzaQUeXLhjr_RhoyFRrHe3"),
    "Rebuffi2021Fixing_106_16_cutmix_ddpm": (106, 16, "1-4qnkveIkeWoGdF72kpEFHETiY3y4_tF"),
    "Rebuffi2021Fixing_28_10_cutmix_ddpm": (28, 10, "1-0EChXbc6pOvx26O17av263bCeqIAz6s"),
    "Rebuffi2021Fixing_70_16_cutmix_ddpm": (70, 16, "1-8CWRT-OFWyrz4T4s0I2mbFjPg8K_MUi"),
    "Rebuffi2021Fixing_70_16_cutmix_extra": (70, 16, "1qKDTp6IJ1BUXZaRtbYuo_t0tuDl_4mLg"),
    "Wang2023Better_WRN-28-10": (28, 10, "1-6MYKJdECDVGaWjj6GgqvaT95BGKhUvI"),
    "Wang2023Better_WRN-70-16": (70, 16, "1-RF7ZSS-PAh6bfQcuqx4lh9bc9BUGnap"),
    "L2/Gowal2020Uncovering": (70, 16, "1QL4SNvYydjIg1uI3VP9SyNt-2kTXRisG"),
    "L2/Gowal2020Uncovering_extra": (70, 16, "1pkZDCpCBShpAnx92n8PUeNOY1fSiTi0s"),
    "L2/Rebuffi2021Fixing_28_10_cutmix_ddpm": (28, 10, "1-DUKcvfDzeWwt0NK7q2XvU-dIi8up8B0"),
    "L2/Rebuffi2021Fixing_70_16_cutmix_ddpm": (70, 16, "1-8ECIOYF4JB0ywxJOmhkefnv4TW-KuXp"),
    "L2/Rebuffi2021Fixing_70_16_cutmix_extra": (70, 16, "1JX82BDVBNO-Ffa2J37EuB8C-aFCbz708"),
    "L2/Wang2023Better_WRN-28-10": (28, 10, "1-fwKiJXEqHHUngt8wKsNnHuD4vAPvPXC"),
    "L2/Wang2023Better_WRN-70-16": (70, 16, "101UyURyte05tJLA9VFRBN6UDLyn-0sJw"),
}

ZOO: dict[str, Entry] = {
    "Standard": CifarEntry(
        28, 10, "1t98aEuzeTL8P7Kpd5DIrCoCL21BNZUhC", TRADES, mean=(0.0,) * 3, std=(1.0,) * 3
    ),
    **{name: CifarEntry(*row) for name, row in _ADVERSARIALLY_TRAINED.items()},
    "DiffPure/wideresnet-70-16": CifarEntry(70, 16, None),
    "DiffPure/wrn-70-16-dropout": CifarEntry(70, 16, None, TRADES),
    "Standard_R50": ImageNetEntry("resnet50", None),
    "Engstrom2019Robustness": ImageNetEntry("resnet50", "1T2Fvi1eCJTeAOEzrH_4TAIwO8HTOYVyn"),
    "Salman2020Do_R18": ImageNetEntry("resnet18", "1OThCOQCOxY6lAgxZxgiK3YuZDD7PPfPx"),
    "Salman2020Do_R50": ImageNetEntry("resnet50", "1TmT5oGa1UvVjM3d-XeSj_XmKqBNRUg8r"),
    "Salman2020Do_50_2": ImageNetEntry("wide_resnet50_2", "1OT7xaQYljrTr3vGbM37xK9SPoPJvbSKB"),
    "Wong2020Fast": ImageNetEntry("resnet50", "1deM2ZNS5tf3S_-eRURJi-IlvUL8WJQ_w", size=288),
}
