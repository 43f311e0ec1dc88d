// A pi extension: the hop's system prompt, notes, the checkpoint and the permission rules.
import { readFileSync } from "node:fs";
import { claimNotes, findDenial, settings } from "./scripts.mjs";

const GUARDED_TOOLS = ["bash", "edit", "write"];

export default function registerHooks(pi) {
  // --append-system-prompt would replace the user's APPEND_SYSTEM.md.
  pi.on("before_agent_start", ({ systemPromptOptions: options }) => {
    const text = readFileSync(settings.system_prompt_path, "utf8");
    if (options.appendSystemPrompt?.includes(text)) return;
    options.appendSystemPrompt = [options.appendSystemPrompt, text].filter(Boolean).join("\n\n");
  });

  pi.on("turn_end", async ({ toolResults, entries, outcome }) => {
    if (outcome !== "completed" || toolResults.length === 0) return undefined;
    const content = await claimNotes({ waitsAtCheckpoint: true });
    if (!content) return undefined;
    return { entries: [...entries, { type: "custom_message", customType: "onlyne-swarm-note", content, display: true }] };
  });

  pi.on("tool_call", async ({ toolName, input }, { cwd }) => {
    const reason = GUARDED_TOOLS.includes(toolName) && (await findDenial(toolName, input, cwd));
    return reason ? { block: true, reason } : undefined;
  });
}
