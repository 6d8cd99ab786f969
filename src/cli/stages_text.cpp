#include "cli/stages_text.h"

namespace stoker::cli {

// Written for Stoker, so no model has learnt it by heart.
const std::string_view kStagesText =
    R"(The ferry to the island leaves twice a day in winter, and only if the wind allows. Most of the people on
board know each other. They sit in the same seats every week, drink coffee from paper cups and talk about the
price of fuel, the new doctor, and whether the school will stay open for another year. Visitors usually stand
outside at first, take a few pictures of the harbour, and come in again as soon as the boat has passed the
lighthouse and begins to roll.

Why does bread rise? Yeast feeds on the sugars in flour and gives off carbon dioxide. When the dough is kneaded,
its proteins link up into an elastic network called gluten, which traps the gas in thousands of small bubbles.
In the oven the bubbles expand, the starch sets, and the yeast dies. A cold kitchen slows the process down,
which is why many bakers leave their dough in the refrigerator overnight: it takes longer, but tastes better.

Question: A train travels 180 kilometres in two and a half hours. It then goes on for another 45 minutes at the
same speed. How far has it travelled in total?
Answer: The speed is 180 / 2.5 = 72 kilometres per hour. In 45 minutes, which is 0.75 hours, the train covers
72 * 0.75 = 54 kilometres. The total distance is therefore 180 + 54 = 234 kilometres.

The following function counts how often each word occurs in a file and returns the most common ones.

```python
from collections import Counter

def most_common_words(path, limit=10):
    counts = Counter()
    with open(path, encoding="utf-8") as file:
        for line in file:
            counts.update(word.lower() for word in line.split())
    return counts.most_common(limit)

for word, count in most_common_words("notes.txt"):
    print(f"{word}: {count}")
```

It reads one line at a time, so it also works for files that are too large to fit in memory.

Dear customer,

Thank you for your message. We are sorry that the parcel arrived late and that one of the glasses was broken.
A replacement will be sent tomorrow at no cost, and you do not need to return the damaged item. If you would
rather have a refund, please reply to this email with your order number, and we will transfer the money within
five working days.

The printing press spread through Europe in the second half of the fifteenth century. Before that, books had
been copied by hand, and few people outside monasteries and universities owned any. Within fifty years there
were printers in more than two hundred towns. Prices fell, spelling became more regular, and an argument made
in one country could be read in another a few weeks later.

{"name": "get_weather", "arguments": {"city": "Lisbon", "unit": "celsius", "days": 3}}

Am Samstag fahren wir mit dem Zug in die Berge, wenn das Wetter gut ist. Le marché ouvre à sept heures, et il
vaut mieux arriver tôt. Mañana por la tarde vamos a visitar a mis abuelos, que viven cerca del mar.

"Did you lock the door?" she asked, when they were already halfway down the street.
He stopped and thought about it. "I remember looking for the keys," he said.
"That is not what I asked."
They stood in the rain for a moment, and then, without another word, they both turned around and walked back.
)";

}  // namespace stoker::cli
