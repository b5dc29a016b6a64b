//! A report as one HTML file that needs no network. Its figures go in as JSON, and its script draws them. That sets
//! names only as text, so nothing in a model or a table can become markup.

/// `data` has the page's `kind`, its `model`, the lines of its `run`, its `facts`, and whatever `script` reads.
pub(crate) fn html(body: &str, script: &str, data: &serde_json::Value) -> String {
    let scripts = [include_str!("charts.js"), include_str!("frame.js"), script].join("\n");
    // Within a script element, only a "<" can end the element or change how it is read.
    include_str!("frame.html")
        .replace("<!-- body -->", body)
        .replace("/* style */", include_str!("page.css"))
        .replace("/* script */", &scripts)
        .replace("/* data */", &data.to_string().replace('<', "\\u003c"))
}
