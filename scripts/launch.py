"""A launch script to copy: build an engine from a config file, and answer a batch of prompts.

scripts/run python scripts/launch.py configs/smollm2-135m.yaml
"""

import argparse

from jaxbatch import LLM, SamplingParams

QUESTIONS = [
    "What is the capital of France?",
    "Name three primary colours.",
    "Write one sentence about the sea.",
]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("config", help="a YAML file of engine options")
    parser.add_argument("questions", nargs="*", default=QUESTIONS)
    args = parser.parse_args()

    with LLM.from_config(args.config) as llm:
        conversations = [[{"role": "user", "content": question}] for question in args.questions]
        results = llm.chat(conversations, SamplingParams(temperature=0, max_tokens=64))
        for question, result in zip(args.questions, results):
            print(f"> {question}\n{result.outputs[0].text}\n")
        print(llm.stats())


if __name__ == "__main__":
    main()
