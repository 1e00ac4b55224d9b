"""Settings of the eval stage."""

from dataclasses import dataclass

from trainworks.config.alignment import check_room
from trainworks.config.data import Data, DataConfig, sources_of
from trainworks.config.section import setting
from trainworks.errors import ConfigError


@dataclass(frozen=True, kw_only=True)
class EvalConfig(DataConfig):
    """`data` holds questions with answers, chats or plain text; `pairs` holds preferences."""

    pairs: Data | None = None
    limit: int | None = setting(None, least=1)
    max_new_tokens: int = setting(256, least=1)
    samples: int = setting(0, least=0)
    batch_size: int = setting(32, least=1, execution=True)

    def check(self) -> None:
        super().check()
        check_room(self.max_new_tokens, self.max_length)
        if self.fim != type(self.fim)():
            raise ConfigError("fim", "applies to pretraining text only.")
        if self.validation != type(self.validation)():
            raise ConfigError("validation", "eval scores all of its data and holds none out.")
        for key, data in (("data", self.data), ("pairs", self.pairs)):
            if any(source.weight for source in sources_of(data)):
                raise ConfigError(key, "takes no weights: eval scores every row once.")
