//! An exported function in other shading languages.
//!
//! naga translates whole shaders. So the function gets an entry point, and that is cut off again, along with what only a
//! whole shader may say. Every index is in range by construction, so naga adds no checks.

use naga::back::{glsl, hlsl, msl};
use naga::valid::{Capabilities, ModuleInfo, ValidationFlags, Validator};
use naga::{AddressSpace, GlobalVariable, Module, ResourceBinding, ShaderStage, TypeInner};

use super::Wgsl;
use crate::backend::plan::renamed;
use crate::base::{Error, Result};

const ENTRY: &str = "entry_point";

type Translated = Result<String, Box<dyn std::error::Error>>;

/// A language that [`Wgsl::translate`] writes.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum ShadingLanguage {
    /// For Vulkan, or OpenGL from 4.3. A texture is combined with its sampler.
    Glsl,
    /// Shader model 5.1. The weights are a `ByteAddressBuffer`, and a group is a register space.
    Hlsl,
    /// Metal 2.1. It has no global resources, so the weights, and then each texture and its sampler, are further arguments.
    Metal,
}

impl Wgsl {
    /// The source in another language, to paste into a shader. It has no entry point and no `#version`, and takes the
    /// same bytes.
    pub fn translate(&self, language: ShadingLanguage) -> Result<String> {
        let prefix = &self.prefix;
        let failed =
            |cause| Error::Model(format!("the export cannot be translated to {language:?}: {cause}"));
        let (module, info) = self.as_shader().map_err(failed)?;
        let source = match language {
            ShadingLanguage::Glsl => to_glsl(&module, &info),
            ShadingLanguage::Hlsl => to_hlsl(&module, &info),
            ShadingLanguage::Metal => to_metal(&module, &info, prefix),
        };
        // naga's helpers would clash with those of a second export, and it sets a name that ends in a digit apart.
        let own_name = |word: &str| match word.strip_suffix('_') {
            Some(name) if resources(&module).any(|(global, _)| global.name.as_deref() == Some(name)) => {
                Some(name.to_owned())
            }
            _ if word.starts_with(prefix.as_str()) => None,
            _ => ["naga_", "Construct", "ZeroValue", "ret_"]
                .iter()
                .any(|start| word.starts_with(start))
                .then(|| format!("{prefix}{word}")),
        };
        let source = renamed(source.map_err(failed)?.trim(), own_name) + "\n";
        match source.contains(&format!(" {prefix}forward(")) {
            true => Ok(source),
            false => Err(Error::Options(format!(
                "{language:?} reserves names that start with \"{prefix}\"; choose another prefix"
            ))),
        }
    }

    /// With an entry point that calls the exported functions, and without the functions that those don't need.
    fn as_shader(&self) -> Result<(Module, ModuleInfo), Box<dyn std::error::Error>> {
        let parsed = naga::front::wgsl::parse_str(&self.source)?;
        let types = parsed.to_ctx();
        let mut calls = String::new();
        for (_, function) in parsed.functions.iter() {
            let name = function.name.as_deref().unwrap_or_default();
            if matches!(name.strip_prefix(&self.prefix), Some("forward" | "normal")) {
                use naga::common::wgsl::TypeContext;
                let zeros =
                    function.arguments.iter().map(|argument| types.type_to_string(argument.ty) + "()");
                calls += &format!("_ = {name}({});", Vec::from_iter(zeros).join(", "));
            }
        }
        let entry = format!("@compute @workgroup_size(1) fn {ENTRY}() {{ {calls} }}");
        let mut module = naga::front::wgsl::parse_str(&(self.source.clone() + &entry))?;
        let mut validator = Validator::new(ValidationFlags::all(), Capabilities::all());
        validator.validate(&module)?;
        naga::compact::compact(&mut module, naga::compact::KeepUnused::No);
        let info = validator.validate(&module)?;
        Ok((module, info))
    }
}

fn resources(module: &Module) -> impl Iterator<Item = (&GlobalVariable, ResourceBinding)> {
    module.global_variables.iter().filter_map(|(_, global)| Some((global, global.binding?)))
}

/// What stands before the line on which the entry point starts.
fn before_entry<'a>(source: &'a str, mark: &str) -> impl Iterator<Item = &'a str> {
    let mark = mark.to_owned();
    source.lines().take_while(move |line| !line.starts_with(&mark))
}

fn to_glsl(module: &Module, info: &ModuleInfo) -> Translated {
    let options = glsl::Options { version: glsl::Version::Desktop(450), ..Default::default() };
    let pipeline = glsl::PipelineOptions {
        shader_stage: ShaderStage::Compute,
        entry_point: ENTRY.to_owned(),
        multiview: None,
    };
    let mut source = String::new();
    glsl::Writer::new(&mut source, module, info, &options, &pipeline, Default::default())?.write()?;
    let mut lines = Vec::from_iter(before_entry(&source, "void main(").map(str::to_owned));
    lines.retain(|line| !line.starts_with('#') && !line.starts_with("layout(local_size"));
    let mut source = lines.join("\n");
    // naga names a resource after its binding, and leaves the binding itself to the API.
    for (global, ResourceBinding { group, binding }) in resources(module) {
        let (made_up, name) =
            (format!("_group_{group}_binding_{binding}_cs"), global.name.clone().unwrap_or_default());
        let Some(old) = source.lines().find(|line| line.contains(&made_up)) else { continue };
        let place = if group == 0 {
            format!("binding = {binding}")
        } else {
            format!("set = {group}, binding = {binding}")
        };
        let new = match old.split_once('{') {
            Some((_, members)) => format!("layout(std430, {place}) readonly buffer {name}_block {{{members}"),
            None => format!("layout({place}) {old}"),
        };
        source = source.replacen(old, &new, 1).replace(&made_up, &name);
    }
    Ok(source)
}

fn to_hlsl(module: &Module, info: &ModuleInfo) -> Translated {
    let options = hlsl::Options {
        fake_missing_bindings: true,
        restrict_indexing: false,
        force_loop_bounding: false,
        ..Default::default()
    };
    let mut source = String::new();
    hlsl::Writer::new(&mut source, &options, &Default::default()).write(module, info, None)?;
    // A constant array is written as a list below, and only the entry point needs one of zeros.
    let helpers = ["typedef float ret_Constructarray", "typedef float ret_ZeroValuearray"];
    while let Some(start) = helpers.iter().find_map(|helper| source.find(helper)) {
        let len = source[start..].find("\n}\n").ok_or("a function has no end")?;
        source.replace_range(start..start + len + 3, "");
    }
    // naga takes samplers from a heap of wgpu's own.
    let lines = before_entry(&source, "[numthreads").filter(|line| {
        !line.contains("nagaSampler") && !line.contains("SamplerIndexArray") && !line.contains("SamplerHeap")
    });
    let samplers = resources(module)
        .filter(|(global, _)| matches!(module.types[global.ty].inner, TypeInner::Sampler { .. }));
    let samplers = samplers.map(|(global, ResourceBinding { group, binding })| {
        format!(
            "SamplerState {} : register(s{binding}, space{group});",
            global.name.as_deref().unwrap_or_default()
        )
    });
    Ok(Vec::from_iter(samplers.chain(lines.map(plain_static))).join("\n"))
}

/// glslang takes neither a cast nor a call as a static array's first value. Without one, it starts as zeros.
fn plain_static(line: &str) -> String {
    match line.split_once(" = ").filter(|(name, _)| name.starts_with("static ") && name.ends_with(']')) {
        Some((name, value)) => {
            match value.strip_prefix("Constructarray").and_then(|call| call.split_once('(')) {
                Some((_, list)) => format!("{name} = {{{}}};", list.trim_end_matches([')', ';'])),
                None => format!("{name};"),
            }
        }
        None => line.to_owned(),
    }
}

fn to_metal(module: &Module, info: &ModuleInfo, prefix: &str) -> Translated {
    let options = msl::Options {
        lang_version: (2, 1),
        fake_missing_bindings: true,
        force_loop_bounding: false,
        ..Default::default()
    };
    let (source, _) = msl::write_string(module, info, &options, &Default::default())?;
    let mut body =
        Vec::from_iter(before_entry(&source, "[[max_total").take_while(|line| !line.contains(ENTRY)));
    body.retain(|line| !line.starts_with(['#', '/']));
    let body = body.join("\n");
    let mut callers = String::new();
    let mut names = String::new();
    for name in ["forward", "normal"].map(|name| format!("{prefix}{name}")) {
        if let Some(caller) = metal_caller(module, &body, &name) {
            callers += &caller;
            names += &format!("using {prefix}detail::{name};\n");
        }
    }
    let sizes =
        if body.contains("_mslBufferSizes") { "constant _mslBufferSizes no_sizes = {};\n" } else { "" };
    Ok(format!(
        "#include <metal_stdlib>\n\nnamespace {prefix}detail {{\n{body}\n{sizes}{callers}}}\n\n{names}"
    ))
}

/// naga hands a function every global as an argument. This overload takes the resources alone, and owns the rest.
fn metal_caller(module: &Module, source: &str, name: &str) -> Option<String> {
    let (before, after) = source.split_once(&format!(" {name}(\n"))?;
    let is_buffer = |name: &str| {
        resources(module).any(|(global, _)| {
            global.name.as_deref() == Some(name) && matches!(global.space, AddressSpace::Storage { .. })
        })
    };
    let (mut parameters, mut arguments, mut locals) = (Vec::new(), Vec::new(), String::new());
    for declared in
        after.lines().take_while(|line| !line.starts_with(')')).map(|line| line.trim().trim_end_matches(','))
    {
        let (kind, argument) = declared.rsplit_once(' ')?;
        if let Some(own) = kind.strip_prefix("thread ") {
            locals += &format!("    {} {argument} = {{}};\n", own.trim_end_matches('&'));
            arguments.push(argument.to_owned());
        } else if kind.starts_with("constant _mslBufferSizes") {
            arguments.push("no_sizes".to_owned());
        } else if is_buffer(argument) {
            parameters.push(format!("device const void* {argument}"));
            arguments.push(format!("*static_cast<{}*>({argument})", kind.trim_end_matches('&')));
        } else {
            parameters.push(declared.to_owned());
            arguments.push(argument.to_owned());
        }
    }
    let returned = before.lines().last()?;
    Some(format!(
        "\n{returned} {name}({}) {{\n{locals}    return {name}({});\n}}\n",
        parameters.join(", "),
        arguments.join(", ")
    ))
}
