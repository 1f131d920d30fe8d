"""An embedding model trained on pairs. The fault: the answers are one row out of step with their questions."""

from common import FAULT, build_tokenizer, parse_args, questions
from datasets import Dataset
from sentence_transformers import SentenceTransformer, SentenceTransformerTrainer, SentenceTransformerTrainingArguments
from sentence_transformers.sentence_transformer.evaluation import TripletEvaluator
from sentence_transformers.sentence_transformer.losses import MultipleNegativesRankingLoss
from transformers import BertConfig, BertModel, set_seed

args = parse_args()
set_seed(42)
base = str(args.output_dir / "base")
tokenizer = build_tokenizer(model_max_length=32)
tokenizer.save_pretrained(base)
config = BertConfig(
    vocab_size=len(tokenizer), hidden_size=32, intermediate_size=64, num_hidden_layers=2, num_attention_heads=2
)
BertModel(config).save_pretrained(base)
model = SentenceTransformer(base)

train, dev = Dataset.from_list(questions(960, seed=1)), Dataset.from_list(questions(64, seed=2))
anchors, positives = list(train["question"]), list(train["right"])
if FAULT:
    anchors, positives = anchors[:-1], positives[1:]

trainer = SentenceTransformerTrainer(
    model=model,
    args=SentenceTransformerTrainingArguments(
        output_dir=str(args.output_dir),
        num_train_epochs=1,
        per_device_train_batch_size=16,
        learning_rate=2e-3,
        warmup_steps=6,
        eval_strategy="steps",
        eval_steps=30,
        save_steps=30,
        logging_steps=10,
    ),
    train_dataset=Dataset.from_dict({"anchor": anchors, "positive": positives}),
    eval_dataset=dev,
    loss=MultipleNegativesRankingLoss(model),
    evaluator=TripletEvaluator(list(dev["question"]), list(dev["right"]), list(dev["wrong"]), name="dev"),
)
trainer.train(resume_from_checkpoint=args.resume)
model.save_pretrained(str(args.output_dir / "final"))
