"""Small PettingZoo games that show what an algorithm adds. Name one as `env.id=treadle.games.commons`."""
