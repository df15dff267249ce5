"""Prints simple questions as JSON Lines, for the teacher of docs/tutorial.md to answer."""

import json
import random

#: Each kind of topic, and the questions that suit it.
TOPICS = {
    "country": """Argentina Australia Austria Belgium Brazil Canada Chile China Colombia Cuba
        Denmark Egypt England Ethiopia Finland France Germany Greece Hungary Iceland India Indonesia
        Iran Iraq Ireland Italy Japan Kenya Mexico Morocco Nepal Nigeria Norway Pakistan Peru Poland
        Portugal Russia Scotland Spain Sweden Switzerland Thailand Turkey Ukraine Vietnam""",
    "animal": """ant bat bear bee butterfly camel cat chicken cow crab crocodile deer dog dolphin
        duck eagle elephant fox frog giraffe goat gorilla horse kangaroo lion monkey mouse octopus
        owl panda parrot penguin pig rabbit shark sheep snail snake spider squirrel tiger turtle
        whale wolf zebra""",
    "food": """bread butter cake cheese chocolate coffee corn curry fish fruit garlic honey jam
        juice lemonade milk oatmeal pasta pepper pizza popcorn rice salad salt soup spinach sugar
        sushi tea tofu yogurt""",
    "thing": """airplane backpack battery bicycle boat book bridge bus calculator calendar camera
        candle car chair clock compass computer dictionary engine guitar hammer key knife ladder
        lamp library magnet map microscope mirror museum oven pencil piano printer radio
        refrigerator robot rocket satellite submarine telephone telescope thermometer tractor train
        umbrella violin wheel""",
    "job": """actor architect artist astronaut baker carpenter chef dentist doctor electrician
        engineer farmer firefighter gardener journalist judge lawyer librarian mechanic musician
        nurse painter photographer pilot plumber poet programmer sailor scientist teacher""",
    "nature": """cave cloud comet desert earthquake forest galaxy glacier hurricane island lake
        mountain ocean planet rainbow river star storm swamp tornado valley volcano waterfall""",
    "subject": """algebra art astronomy biology chemistry democracy economics education electricity
        energy evolution friendship geography geometry grammar gravity history honesty inflation
        kindness light medicine memory money music oxygen philosophy photosynthesis physics poetry
        pollution psychology recycling sleep sound water weather""",
    "pastime": """baking basketball camping chess cooking cycling dancing drawing fishing football
        gardening golf hiking knitting painting photography reading running sailing singing skiing
        swimming tennis writing yoga""",
}
QUESTIONS = {
    "country": """What is the capital of {}? | Name the capital city of {}. | Where is {}?
        | Which city is the capital of {}? | What language is spoken in {}? | What is {} known for?
        | What should I see in {}? | What do people eat in {}? | On which continent is {}?""",
    "animal": """What is {}? | What does {} eat? | Where does {} live? | What does {} look like?
        | How does {} move? | Is {} dangerous? | How big is {}?""",
    "food": """What is {}? | How is {} made? | What does {} taste like? | Is {} healthy?
        | What goes well with {}? | Where does {} come from?""",
    "thing": """What is {}? | What is {} used for? | How does {} work? | What is {} made of?
        | Why is {} useful? | Who needs {}?""",
    "job": """What is {}? | What does {} do? | Where does {} work? | How do I become {}?
        | What tools does {} use? | What skills does {} need?""",
    "nature": """What is {}? | How does {} form? | What does {} look like? | Is {} dangerous?
        | Where can I see {}?""",
    "subject": """What is {}? | Why is {} important? | Give me an example of {}.
        | How can I learn about {}? | What does {} mean?""",
    "pastime": """What is {}? | Why do people like {}? | How do I get better at {}?
        | What do I need for {}? | Is {} good for me? | Give me a tip about {}.""",
}
FOR_ALL = "Describe {}. | Tell me about {}. | Give me a fact about {}. | Explain {} to a child."
WITH_ARTICLE = ("animal", "thing", "job", "nature")
#: Asked a bare question, the teacher writes several paragraphs.
FORMS = (
    "{} Answer in one sentence.",
    "{} Answer in one short sentence.",
    "{} Reply in a single sentence.",
    "Answer in one sentence: {}",
)


def main() -> None:
    prompts = []
    for kind, topics in TOPICS.items():
        for topic in topics.split():
            article = ("an " if topic[0] in "aeiou" else "a ") if kind in WITH_ARTICLE else ""
            for template in f"{QUESTIONS[kind]} | {FOR_ALL}".split("|"):
                question = template.strip().format(article + topic)
                prompts += [form.format(question) for form in FORMS]
    random.Random(0).shuffle(prompts)
    for prompt in prompts:
        print(json.dumps({"messages": [{"role": "user", "content": prompt}]}))


if __name__ == "__main__":
    main()
