# For choosing the defaults of rehearse and its rivals, on other data than benchmarks/chat.py reports.
model: {id: HuggingFaceTB/SmolLM2-135M-Instruct, dtype: bfloat16}
train: {epochs: 1, batch_size: 8}

tasks:
  - name: hwu
    kind: text-generation
    data: {hub: DeepPavlov/hwu64}
    prompt: "Intent of: {utterance}"
    where:
      label: [alarm_query, alarm_remove, alarm_set, calendar_query, calendar_remove, calendar_set, email_query,
              email_sendemail, lists_createoradd, lists_remove]
    metrics: [exact_match]
    generate: {max_new_tokens: 8}
    limit: {train: 400}

probes:
  - {name: drift, kind: prompts, data: {builtin: questions, test: validation}}

strategies:
  - lora(rank=16, alpha=16, targets='all')
  - lora(rank=16, alpha=16, targets='all')+rehearse(strength=0.1)
  - lora(rank=16, alpha=16, targets='all')+rehearse(strength=0.3)
  - lora(rank=16, alpha=16, targets='all')+rehearse(strength=1)
  - lora(rank=16, alpha=16, targets='all')+rehearse(strength=3)
  - lora(rank=16, alpha=16, targets='all', lr=5e-4)
  - lora(rank=16, alpha=16, targets='all', lr=3e-4)
  - lora(rank=16, alpha=16, targets='all')+asft
  - lora(rank=16, alpha=16, targets='all')+asft(weighted=False, strength=0.3)
  - lora(rank=16, alpha=16, targets='all')+asft(weighted=False, strength=1)
  - lora(rank=16, alpha=16, targets='all')+eaft
  - osf
  - osf(frozen_share=0.9, lr=1e-3)
