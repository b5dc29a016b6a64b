// The device that the page works on.

import { Device } from "../pkg/nilgrad.js";

/** @typedef {Awaited<ReturnType<typeof adapter>>} Adapter */

const offered = async () => navigator.gpu?.requestAdapter({ powerPreference: "high-performance" });

/** An adapter that is there and fails to open is an error, and no reason to use the CPU path. */
export const open = async () => ((await offered()) ? Device.gpu() : Device.cpu());

export async function adapter() {
  const { info } = await open();
  const { vendor, architecture, description } = (await offered())?.info ?? {};
  const name = description || [vendor, architecture].filter(Boolean).join(" ") || info.name;
  return { ...info, name, is_hardware: isHardware(info) };
}

/** @param {import("../pkg/nilgrad.js").DeviceInfo} info */
export const isHardware = (info) => info.backend !== "cpu" && info.class !== "software";
